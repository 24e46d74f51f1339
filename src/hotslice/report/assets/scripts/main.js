// Unpacks the library and the data that page.py embedded, and draws each section's charts.

function unpackText(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const packed = new Blob([bytes]).stream();
  return new Response(packed.pipeThrough(new DecompressionStream("gzip"))).text();
}

const [library, data] = await Promise.all(["library", "data"].map(unpackText));
const { verification, audit, calibration } = JSON.parse(data);
document.head.append(createElement("script", library));
Bokeh.logger.set_level("warn");

if (calibration) {
  const { scores, selected, selection_field: field } = calibration;
  await drawLosses(calibration);
  await drawScores("calibration", scores, field ?? selected?.field, field && verification.experts);
}
if (verification) {
  const { scores, experts } = verification;
  await drawVerification(verification);
  if (scores) await drawScores("verification", scores, undefined, experts);
}
if (audit) await drawAudit(audit);
document.body.dataset.drawn = "";
