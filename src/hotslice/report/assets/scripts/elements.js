// The HTML around the charts. A checkpoint's text is shown only here, as text nodes.

const tooltip = document.getElementById("tooltip");
const formatFigure = (value, digits = 4) => (value ? value.toPrecision(digits) : String(value ?? "n/a"));
const formatPercent = (share) => `${Number((100 * share).toFixed(1))}%`;
const formatCount = (count) => count.toLocaleString("en");

function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function createTable(header, rows) {
  const createRow = (tag, cells) => createElement("tr", ...cells.map((c) => createElement(tag, c)));
  return createElement("table", createRow("th", header), ...rows.map((row) => createRow("td", row)));
}

/** `describe` turns the hovered or tapped x and y, in the axes' units, into a list of elements. */
function setTooltip(chart, { frame }, describe) {
  chart.onpointermove = chart.onpointerdown = ({ clientX: x, clientY: y }) => {
    const { left, top } = chart.getBoundingClientRect();
    tooltip.hidden = !frame.bbox.contains(x - left, y - top);
    if (tooltip.hidden) return;
    const point = [frame.x_scale.invert(x - left), frame.y_scale.invert(y - top)];
    tooltip.replaceChildren(...describe(...point));
    const { width, height } = tooltip.getBoundingClientRect();
    const right = document.documentElement.clientWidth - 8;
    tooltip.style.left = `${Math.max(8, Math.min(x + 14, right - width))}px`;
    tooltip.style.top = `${y + height + 24 > innerHeight ? y - height - 14 : y + 14}px`;
  };
  chart.onmouseleave = () => (tooltip.hidden = true);
}

/** Call `draw` with `initialIndex`, and with the index of each of `labels` that is clicked. */
async function addSwitch(container, labels, initialIndex, draw) {
  const buttons = labels.map((label) => createElement("button", label));
  let pending = Promise.resolve();
  const select = (index) =>
    (pending = pending.then(async () => {
      await draw(index);
      buttons.forEach((button, i) => (button.ariaPressed = i === index));
    }));
  buttons.forEach((button, index) => (button.onclick = () => select(index)));
  if (labels.length > 1) container.append(...buttons);
  await select(initialIndex);
}

addEventListener("scroll", () => (tooltip.hidden = true));
