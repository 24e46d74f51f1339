// The scores of experts, and the share of them that the selection keeps.

// The color scale leaves out this share of the cells at each end, so that outliers do not flatten it.
const OUTLIER_SHARE = 0.02;

/** `selection` has the columns `layer` and `expert`, or is undefined if these scores made none. */
async function drawScores(name, scores, field, selection) {
  const [map, keptChart, concentrationChart] = ["score-map", "kept-share", "concentration"].map(
    (id) => document.getElementById(`${name}-${id}`),
  );
  const grid = arrangeExperts(scores);
  const keys = new Set(selection?.layer.map((layer, i) => `${layer} ${selection.expert[i]}`));
  const isKept = scores.layer.map((layer, i) => keys.has(`${layer} ${scores.expert[i]}`));
  const criteria = Object.keys(scores.criteria);
  // A share has no meaning if a score is negative.
  const columns = Object.values(scores.criteria);
  const hasShares = columns.every((values) => findMin(values) >= 0) && columns[0].some(Boolean);

  const legend = map.previousElementSibling;
  legend.querySelector(".dropped").hidden = !selection || isKept.every(Boolean);
  if (!hasShares) keptChart.closest(".columns").remove();
  else if (!selection) keptChart.parentElement.remove();

  const describe = (index) => [
    createTable([], criteria.map((c) => [c, formatScore(scores.criteria[c][index])])),
    createElement("p", selection ? (isKept[index] ? "selected" : "not selected") : ""),
  ];
  const container = map.parentElement.querySelector(".switch");
  await addSwitch(container, criteria, Math.max(0, criteria.indexOf(field)), async (index) => {
    const values = columns[index];
    const layers = grid.indices.map((row) => summarizeLayer(row.flat(), values, isKept));
    const getRatio = (value, i) => value / (layers[grid.cells[i].y].median || 1);
    const positions = computePositions(legend, hasShares ? values.map(getRatio) : values, hasShares);
    const [getFill, getDroppedFill] = [
      createGradient("low", "middle", "high"),
      createGradient("dropped-low", "dropped-high"),
    ];
    const fills = positions.map((p, i) => (!selection || isKept[i] ? getFill : getDroppedFill)(p));
    await drawMap(map, grid, { fills, describe, absentText: "no score" });
    if (hasShares && selection) await drawKeptShares(keptChart, scores.layers, layers);
    if (hasShares) await drawConcentration(concentrationChart, layers);
  });
}

function formatScore(score) {
  return Number.isSafeInteger(score) ? formatCount(score) : formatFigure(score);
}

/** `topShares[k]` is the share of the layer's score that its k highest experts have. */
function summarizeLayer(indices, values, isKept) {
  const sorted = indices.map((i) => values[i]).sort((a, b) => b - a);
  const kept = indices.filter((i) => isKept[i]).map((i) => values[i]);
  const total = computeSum(sorted);
  let partialSum = 0;
  return {
    median: sorted[sorted.filter(Boolean).length >> 1], // of the scores other than 0
    expertCount: sorted.length,
    keptCount: kept.length,
    keptShare: total ? computeSum(kept) / total : 0,
    topShares: [0, ...sorted.map((value) => (partialSum += value) / total)],
  };
}

/** Each value's position on the color scale. Ratios to the layer's median have a logarithmic one. */
function computePositions(legend, values, areRatios) {
  const sorted = Float64Array.from(areRatios ? values.filter(Boolean) : values).sort();
  const outlierCount = Math.floor(OUTLIER_SHARE * sorted.length);
  const [low, high] = [sorted[outlierCount] ?? 1, sorted.at(-1 - outlierCount) ?? 1];
  const formatLabel = (value) => `${Number(value.toPrecision(2))}${areRatios ? "×" : ""}`;
  setScaleLabels(legend, formatLabel(low), formatLabel(high) + (areRatios ? " the layer's median" : ""));
  const transform = areRatios ? Math.log : Number;
  const span = transform(high) - transform(low) || 1;
  return values.map((value) => (transform(value) - transform(low)) / span);
}

function createSharePlot(settings) {
  const plot = createPlot({ y_range: [0, 1.02], y_axis_label: "share of the score", ...settings });
  setTicks(plot.yaxes[0], [0, 0.25, 0.5, 0.75, 1], formatPercent);
  return plot;
}

/** The dashed line is the share of experts kept, which a random selection would have. */
async function drawKeptShares(chart, numbers, layers) {
  const plot = createSharePlot({ x_range: [-0.5, layers.length - 0.5], x_axis_label: "layer" });
  setTicks(plot.xaxes[0], listSpacedTicks(layers.length, chart.clientWidth / 50), (x) => numbers[x]);
  const x = listIndices(layers.length);
  const top = layers.map((layer) => layer.keptShare);
  plot.vbar({ x, top, width: 0.8, fill_color: getColor("middle"), line_color: null });
  plot.line({
    x: x.flatMap((center) => [center - 0.5, center + 0.5]),
    y: layers.flatMap((layer) => Array(2).fill(layer.keptCount / layer.expertCount)),
    line_color: getColor("ink"),
    line_dash: "dashed",
  });
  await showPlot(chart, plot, (position) => {
    const index = findNearestIndex(position, layers.length);
    const { keptCount, expertCount, keptShare } = layers[index];
    const text = `${keptCount} of ${expertCount} experts keep ${formatPercent(keptShare)} of the score`;
    return [createElement("b", `Layer ${numbers[index]}`), createElement("p", text)];
  });
}

/** The mean over the layers, in a band from the lowest layer to the highest. */
async function drawConcentration(chart, layers) {
  const scored = layers.filter((layer) => layer.median);
  const x = listIndices(findMax(layers.map((layer) => layer.topShares.length)));
  const shares = x.map((count) => scored.map((layer) => layer.topShares[count] ?? 1));
  const means = shares.map((values) => computeSum(values) / values.length);
  const [y1, y2] = [shares.map(findMin), shares.map(findMax)];
  const plot = createSharePlot({ x_range: [0, x.at(-1)], x_axis_label: "top experts in each layer" });
  setTicks(plot.xaxes[0], listSpacedTicks(x.length, chart.clientWidth / 50), String);
  plot.varea({ x, y1, y2, fill_color: getColor("low"), fill_alpha: 0.5 });
  plot.line({ x: [0, x.at(-1)], y: [0, 1], line_color: getColor("ink"), line_dash: "dashed" });
  plot.line({ x, y: means, line_color: getColor("high"), line_width: 2 });
  await showPlot(chart, plot, (position) => {
    const count = findNearestIndex(position, x.length);
    const [mean, low, high] = [means, y1, y2].map((values) => formatPercent(values[count]));
    return [
      createElement("b", `The top ${count} of ${x.at(-1)} experts`),
      createElement("p", `have ${mean} of the score; ${low} to ${high} by layer`),
    ];
  });
}
