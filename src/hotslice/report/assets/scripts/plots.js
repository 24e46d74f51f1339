// What all charts share: colors, axes and ticks.

const style = getComputedStyle(document.body);
const getColor = (name) => style.getPropertyValue(`--${name}`).trim();
const findMax = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const findMin = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const computeSum = (values) => values.reduce((a, b) => a + b, 0);
const listIndices = (count) => Array.from({ length: count }, (_, i) => i);
const findNearestIndex = (position, count) => Math.max(0, Math.min(count - 1, Math.round(position)));

/** A function from a position between 0 and 1 to a color on the gradient through `names`. */
function createGradient(...names) {
  const colors = Bokeh.Palettes.interp_palette(names.map(getColor), 256);
  return (position) => `rgb(${colors[findNearestIndex(255 * position, 256)].slice(0, 3)})`;
}

/** A figure that fills its element, with no frame or toolbar. */
function createPlot({ hasGrid = true, ...settings }) {
  const plot = Bokeh.Plotting.figure({
    sizing_mode: "stretch_both",
    tools: [],
    toolbar_location: null,
    outline_line_color: null,
    min_border_left: 44,
    min_border_right: 12,
    min_border_top: 8,
    ...settings,
  });
  plot.xgrids[0].visible = false;
  plot.ygrids[0].setv({ visible: hasGrid, grid_line_color: getColor("absent") });
  for (const axis of plot.axes) {
    axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null });
    axis.setv({ major_tick_out: 0, minor_tick_out: 0, axis_label_standoff: 4 });
    axis.major_label_standoff = 7;
    axis.ticker.desired_num_ticks = 5;
    for (const [label, size] of [["axis_label", "13px"], ["major_label", "11px"]]) {
      axis.setv({
        [`${label}_text_font`]: style.fontFamily,
        [`${label}_text_font_size`]: size,
        [`${label}_text_font_style`]: "normal",
        [`${label}_text_color`]: getColor("muted"),
      });
    }
  }
  return plot;
}

/** Replace the plot in the element `chart`. `describe` is as for `setTooltip`. */
async function showPlot(chart, plot, describe) {
  plot.ygrids[0].ticker = plot.yaxes[0].ticker;
  chart.view?.remove();
  chart.view = await Bokeh.Plotting.show(plot, chart);
  setTooltip(chart, chart.view, describe);
}

function setTicks(axis, ticks, formatLabel) {
  axis.ticker = new Bokeh.FixedTicker({ ticks });
  axis.major_label_overrides = new Map(ticks.map((tick) => [tick, String(formatLabel(tick))]));
}

/** At most about `limit` of the integers below `count`: every 1, 2, 4, ... of them. */
function listSpacedTicks(count, limit) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(count / limit)));
  return listIndices(Math.ceil(count / step)).map((i) => i * step);
}

/** Round numbers for a logarithmic axis that spans a factor of ten or more. */
function listLogarithmicTicks(low, high) {
  const first = Math.floor(Math.log10(low));
  const multiples = high / low < 100 ? [1, 2, 5] : high / low < 1e4 ? [1, 3] : [1];
  return listSpacedTicks(Math.log10(high) - first + 1, 8)
    .flatMap((power) => multiples.map((multiple) => Number(`${multiple}e${first + power}`)))
    .filter((tick) => low <= tick && tick <= high);
}

function setLogarithmicTicks(axis, low, high) {
  const formatLabel = (tick) => (tick < 0.001 || tick > 10000 ? tick.toExponential() : tick);
  setTicks(axis, listLogarithmicTicks(low, high), formatLabel);
}
