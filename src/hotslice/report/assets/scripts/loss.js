// The loss that each criterion causes, against the size of the pruned model.

const SIZE_UNITS = ["bytes", "KB", "MB", "GB", "TB"];
const MAX_PERPLEXITY_RATIO = 4;

async function drawLosses({ candidates, full_size: fullSize, selected }) {
  if (!candidates.length) return;
  const domains = Object.keys(candidates[0].domains);
  const labels = domains.length > 1 ? ["all domains", ...domains] : domains;
  await addSwitch(document.querySelector("#loss .switch"), labels, 0, async (index) => {
    const points = candidates.map((candidate) => ({
      ...candidate,
      ...(index ? candidate.domains[labels[index]] : candidate.loss),
      isSelected: candidate.keep === selected?.keep && candidate.field === selected?.field,
    }));
    await drawCurves(document.getElementById("kl-curve"), points, fullSize, describeKlAxis(points));
    const perplexityChart = document.getElementById("perplexity-curve");
    await drawCurves(perplexityChart, points, fullSize, describePerplexityAxis(points));
  });
}

/** The full model's KL is 0, which a logarithmic axis cannot show. */
function describeKlAxis(points) {
  const values = points.map((point) => point.kl);
  const [low, high] = [findMin(values), findMax(values)];
  const axis = { key: "kl", title: "KL, in nats per token" };
  if (!(low > 0 && high > 10 * low)) return { ...axis, baseline: 0, range: padRange(0, high) };
  return { ...axis, baseline: null, range: [low / 1.5, high * 1.5] };
}

/** A criterion that destroys the model is out of range, so that it does not flatten the others. */
function describePerplexityAxis(points) {
  const baseline = points[0].perplexity_before;
  const values = points.map((point) => point.perplexity_after).filter(Number.isFinite);
  const selected = points.find((point) => point.isSelected)?.perplexity_after ?? 0;
  const limit = MAX_PERPLEXITY_RATIO * Math.max(baseline, findMin(values), selected);
  const shown = [baseline, ...values.filter((value) => value <= limit)];
  const range = padRange(findMin(shown), findMax(shown));
  return { key: "perplexity_after", title: "perplexity", baseline, range };
}

function padRange(low, high) {
  const margin = 0.07 * (high - low || 1);
  return [low - margin, high + margin];
}

/** `baseline` is the full model's value of `key`, or null for a logarithmic axis. */
async function drawCurves(chart, points, fullSize, { key, title, baseline, range }) {
  const exponent = Math.min(SIZE_UNITS.length - 1, Math.floor(Math.log10(fullSize) / 3));
  const getX = (point) => point.size / 1000 ** exponent;
  const getCoordinates = (series) => ({ x: series.map(getX), y: series.map((p) => p[key] ?? NaN) });
  const full = getCoordinates([{ size: fullSize, [key]: baseline }]);
  const plot = createPlot({
    x_range: padRange(findMin(points.map(getX)), full.x[0]),
    y_range: range,
    x_axis_label: `size of the model, in ${SIZE_UNITS[exponent]}`,
    y_axis_label: title,
    y_axis_type: baseline === null ? "log" : "linear",
  });
  if (baseline === null) setLogarithmicTicks(plot.yaxes[0], ...range);
  const dashed = { line_color: getColor("ink"), line_dash: "dashed" };
  plot.vspan(full.x, dashed);
  plot.hspan(full.y, dashed);

  const fields = [...Map.groupBy(points, (point) => point.field).values()];
  for (const [index, series] of [...fields.entries()].reverse()) {
    const color = getColor(`series-${index}`);
    const isInRange = (point) => (point[key] ?? Infinity) <= range[1];
    const shown = getCoordinates(series.filter(isInRange));
    plot.line({ ...shown, line_color: color, line_width: 2 });
    plot.scatter({ ...shown, size: 6, color });
    const x = series.filter((point) => !isInRange(point)).map(getX);
    plot.scatter({ x, y: range[1], marker: "triangle", size: 10, color, level: "overlay" });
  }
  const ring = { size: 15, fill_color: null, line_color: getColor("ink"), line_width: 1.5 };
  plot.scatter({ ...getCoordinates(points.filter((point) => point.isSelected)), ...ring });

  await showPlot(chart, plot, (x) => {
    const { keep } = points.toSorted((a, b) => Math.abs(getX(a) - x) - Math.abs(getX(b) - x))[0];
    const rows = points
      .filter((point) => point.keep === keep)
      .map((point) => [
        point.field,
        `${formatFigure(getX(point))} ${SIZE_UNITS[exponent]}`,
        formatFigure(point.kl, 3),
        formatFigure(point.perplexity_after),
        formatPercent(point.top1_agreement),
      ]);
    const header = ["", "size", "KL", "perplexity", "top-1"];
    return [createElement("b", `keep ${keep}`), createTable(header, rows)];
  });
}
