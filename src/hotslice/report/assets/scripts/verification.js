// The maps and histograms of the fetched experts.

async function drawVerification({ experts, distributions }) {
  const errors = experts.projections.map((rows) => {
    const measured = rows.map((row) => row.at(-1)).filter((error) => error !== null);
    return measured.length ? findMax(measured) : null;
  });
  await drawFindingMaps(["selection-map", "error-map"], arrangeExperts(experts), {
    errors,
    statuses: experts.status,
    describe: (index) => describeExpert(experts, index),
    absentText: "not selected",
  });
  for (const [index, distribution] of distributions.entries()) {
    const chart = document.getElementById(`histogram-${index}`);
    if (chart) await drawHistogram(chart, distribution);
  }
}

function describeExpert({ projections, module, reason }, index) {
  const rows = projections[index].map(([name, format, status, rowCount, cosine, error]) => {
    const values = [formatCount(rowCount), cosine?.toFixed(5) ?? "n/a", formatFigure(error)];
    return [name, format, status, ...values];
  });
  return [
    createTable(["", "format", "status", "rows", "cosine", "error"], rows),
    createElement("code", module[index]),
    createElement("p", reason[index]),
  ];
}

async function drawHistogram(chart, { edges, passed, failed, logarithmic }) {
  const totals = passed.map((count, bin) => count + failed[bin]);
  const maxTotal = findMax(totals);
  // A linear axis would hide one failure beside thousands of projections that passed.
  const hasLogarithmicCounts = failed.some(Boolean) && maxTotal > 50;
  const bottom = hasLogarithmicCounts ? 0.5 : 0;
  const plot = createPlot({
    x_range: [edges[0], edges.at(-1)],
    y_range: [bottom, maxTotal * (hasLogarithmicCounts ? 1.25 : 1.05)],
    x_axis_type: logarithmic ? "log" : "linear",
    y_axis_type: hasLogarithmicCounts ? "log" : "linear",
    x_axis_label: "relative error",
    y_axis_label: "projections",
  });
  if (logarithmic) setLogarithmicTicks(plot.xaxes[0], edges[0], edges.at(-1));
  if (hasLogarithmicCounts) setLogarithmicTicks(plot.yaxes[0], 1, maxTotal);
  else plot.yaxes[0].ticker.min_interval = 1;

  const addBars = (counts, color) => {
    const top = counts.map((count) => count || NaN);
    const [left, right] = [edges.slice(0, -1), edges.slice(1)];
    plot.quad({ left, right, top, bottom, fill_color: getColor(color), line_color: "#fff" });
  };
  // Failures lie behind, and so show as the top of each bar.
  addBars(totals.map((total, bin) => failed[bin] && total), "fail");
  addBars(passed, "middle");
  await showPlot(chart, plot, (error) => {
    const bin = Math.max(0, passed.findLastIndex((_, k) => edges[k] <= error));
    return [
      createElement("b", `${formatFigure(edges[bin])} to ${formatFigure(edges[bin + 1])}`),
      createElement("p", `projections: ${formatCount(totals[bin])}`),
      createElement("p", failed[bin] ? `failed: ${formatCount(failed[bin])}` : ""),
    ];
  });
}
