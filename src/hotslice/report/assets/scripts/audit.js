// The maps of the audit, with a row for each kind of module and a column for each layer.

async function drawAudit({ kinds, cells }) {
  await drawFindingMaps(["audit-map", "audit-error-map"], arrangeModules(kinds, cells), {
    errors: cells.map((cell) => cell.error),
    statuses: cells.map((cell) => cell.status),
    describe: (index) => describeModules(cells[index]),
    absentText: "no such module",
  });
}

/** The last column has the modules outside every layer, such as the embedding. */
function arrangeModules(kinds, modules) {
  const numbers = new Set(modules.map((module) => module.layer));
  const layers = [...numbers].sort((a, b) => (a ?? Infinity) - (b ?? Infinity));
  const indices = kinds.map(() => []);
  const cells = modules.map(({ layer, kind }, i) => {
    const [x, y] = [layers.indexOf(layer), kinds.indexOf(kind)];
    indices[y][x] = i;
    return { x, y };
  });
  const last = layers.length - 1;
  const ticks = listSpacedTicks(last, 10).filter((x) => last - x > last / 16);
  return {
    cells,
    indices,
    width: layers.length,
    rowLabels: kinds,
    minRowHeight: 22,
    columnTicks: [...ticks, last],
    getColumnLabel: (x) => layers[x] ?? "none",
    titles: { x_axis_label: "layer", min_border_right: 16 },
    createTitle(x, y) {
      const layer = layers[x] === null ? "Outside the layers" : `Layer ${layers[x]}`;
      return createElement("b", `${layer}, ${kinds[y]}`);
    },
  };
}

function describeModules({ counts, error, name, reason }) {
  const present = Object.entries(counts).filter(([, count]) => count);
  return [
    createElement("p", present.map(([status, n]) => `${formatCount(n)} ${status}`).join(", ")),
    createElement("p", error === null ? "" : `largest error ${formatFigure(error)}`),
    createElement("code", name),
    createElement("p", reason),
  ];
}
