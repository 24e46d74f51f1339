// Heat maps. A grid has `rowLabels`, `width`, `cells` with their x and y, and `indices[y][x]`.

// Maps of up to this many columns stand side by side.
const NARROW_WIDTH = 64;
// Cells of at least this many pixels have a line around them.
const MIN_RULED_CELL_SIZE = 7;
const MAX_RING_COUNT = 50;

/** The grid of expert_grid.py. Rows are the MoE layers, however sparse their numbers. */
function arrangeExperts({ layers, width, packed, layer, expert }) {
  const rows = new Map(layers.map((number, y) => [number, y]));
  const indices = layers.map(() => []);
  const cells = layer.map((number, i) => {
    const y = rows.get(number);
    const x = packed ? indices[y].length : expert[i];
    indices[y][x] = i;
    return { x, y };
  });
  return {
    cells,
    indices,
    width: packed ? findMax(indices.map((row) => row.length)) : width,
    rowLabels: layers,
    getColumnLabel: (x) => (packed ? "" : x),
    titles: { x_axis_label: packed ? "experts, in order of id" : "expert", y_axis_label: "layer" },
    createTitle(x, y) {
      const id = packed ? expert[indices[y][x]] : x;
      return createElement("b", `Layer ${layers[y]}${id === undefined ? "" : `, expert ${id}`}`);
    },
  };
}

/** `fills` and `statuses` have an entry for each cell. `describe` takes the index of one. */
async function drawMap(chart, grid, { fills, statuses = [], describe, absentText }) {
  const { cells, width, rowLabels, minRowHeight = 4 } = grid;
  const rowCount = rowLabels.length;
  const rowHeight = Math.min(rowCount > 16 ? 16 : 28, (0.8 * chart.clientWidth) / width);
  const height = Math.min(640, Math.max(48, rowCount * Math.max(minRowHeight, rowHeight)));
  chart.style.height = `${Math.round(height) + 46}px`;
  const plot = createPlot({
    ...grid.titles,
    x_range: [-0.5, width - 0.5],
    y_range: [rowCount - 0.5, -0.5],
    hasGrid: false,
    background_fill_color: getColor("absent"),
    // On a touch screen, a drag must scroll the page.
    tools: matchMedia("(hover: hover)").matches ? ["box_zoom"] : [],
  });
  const columns = grid.columnTicks ?? listSpacedTicks(width, chart.clientWidth / 50);
  setTicks(plot.xaxes[0], columns, grid.getColumnLabel);
  setTicks(plot.yaxes[0], listSpacedTicks(rowCount, height / 20), (y) => rowLabels[y]);

  const isRuled = Math.min(chart.clientWidth / width, height / rowCount) >= MIN_RULED_CELL_SIZE;
  // An outline in the cell's own color closes the gaps that antialiasing leaves.
  const shape = { width: 1, height: 1, color: fills, line_width: isRuled ? 0 : 0.6 };
  plot.rect({ ...splitCoordinates(cells), ...shape });
  if (isRuled) {
    const listBorders = (count) => listIndices(count).map((i) => i + 0.5);
    plot.vspan(listBorders(width), { line_color: "#fff" });
    plot.hspan(listBorders(rowCount), { line_color: "#fff" });
  } else {
    addRings(plot, cells, statuses);
  }
  await showPlot(chart, plot, (...point) => {
    const [x, y] = [findNearestIndex(point[0], width), findNearestIndex(point[1], rowCount)];
    const index = grid.indices[y][x];
    const details = index === undefined ? [createElement("p", absentText)] : describe(index);
    return [grid.createTitle(x, y), ...details];
  });
  chart.ondblclick = () => chart.view.reset();
}

/** Draw the map of statuses and that of errors, if the page has them. */
async function drawFindingMaps(ids, grid, { errors, ...options }) {
  const [statusMap, errorMap] = ids.map((id) => document.getElementById(id));
  (statusMap ?? errorMap)?.closest(".maps").classList.toggle("wide", grid.width > NARROW_WIDTH);
  if (statusMap) await drawMap(statusMap, grid, { ...options, fills: options.statuses.map(getColor) });
  if (!errorMap) return;
  const fills = computeErrorFills(errorMap.previousElementSibling, errors, options.statuses);
  await drawMap(errorMap, grid, { ...options, fills });
}

/** Failures and errors of 0 have their own colors, so that they do not flatten the scale. */
function computeErrorFills(legend, errors, statuses) {
  const categories = errors.map((error, i) => {
    if (statuses[i] === "fail") return "fail";
    return error ? "scale" : error === 0 ? "identical" : "unverified";
  });
  for (const category of new Set(categories)) legend.querySelector(`.${category}`).hidden = false;
  const scaled = errors.filter((_, i) => categories[i] === "scale");
  const high = findMax(scaled);
  const low = findMin(scaled) < high ? findMin(scaled) : 0;
  setScaleLabels(legend, formatFigure(low), formatFigure(high));
  const getFill = createGradient("low", "middle", "high");
  return categories.map((category, i) =>
    category === "scale" ? getFill((errors[i] - low) / (high - low)) : getColor(category),
  );
}

function setScaleLabels(legend, lowLabel, highLabel) {
  const scale = legend.querySelector(".scale");
  [scale.firstChild.textContent, scale.lastChild.textContent] = [lowLabel, highLabel];
}

/** Among thousands of cells, the few that did not pass would be easy to miss. */
function addRings(plot, cells, statuses) {
  for (const status of ["unverified", "warn", "fail"]) {
    const marked = cells.filter((_, i) => statuses[i] === status);
    if (marked.length > Math.min(MAX_RING_COUNT, cells.length / 10)) continue;
    const ring = { size: 13, fill_color: null, line_color: getColor(status), line_width: 2 };
    plot.scatter({ ...splitCoordinates(marked), level: "overlay", ...ring });
  }
}

function splitCoordinates(cells) {
  return { x: cells.map((cell) => cell.x), y: cells.map((cell) => cell.y) };
}
