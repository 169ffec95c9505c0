// Shows diagrams that are already laid out. Opening a box stretches its diagram along the lines
// through the box's centre, which only ever moves things apart, so nothing comes to overlap.
// Points are [across, along] the flow.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const canvas = document.getElementById("canvas");
const view = document.getElementById("view");
const [PAD, BAR, BEND, MARGIN] = [12, 22, 10, 24];
const camera = { x: 0, y: 0, scale: 1 };
const toggled = new Set();
let allOpen = data.expand;
let size = [1, 1];

const turned = (across, along) => (data.sideways ? [along, across] : [across, along]);
const isOpen = (path) => toggled.has(path) !== allOpen;

function add(parent, tag, attributes, text) {
  const element = document.createElementNS(canvas.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

// The total of the amounts that lie before a position.
function before(amounts) {
  const places = [...amounts.keys()].sort((a, b) => a - b);
  const sums = [0];
  for (const place of places) sums.push(sums.at(-1) + amounts.get(place));
  return (at) => {
    let [low, high] = [0, places.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (places[middle] < at) low = middle + 1;
      else high = middle;
    }
    return sums[low];
  };
}

function measure(diagram, prefix) {
  const [lefts, rights, longer] = [new Map(), new Map(), new Map()];
  const grow = (map, key, amount) => map.set(key, Math.max(map.get(key) ?? 0, amount));
  const boxes = diagram.boxes.map((box) => {
    const path = prefix + diagram.steps[box.step].name;
    const half = box.across / 2;
    const item = { box, path, left: half, right: half, along: box.along };
    if (box.inside === null || !isOpen(path)) return item;
    const inner = (item.inner = measure(data.diagrams[box.inside], `${path}.`));
    item.left = Math.max(half, PAD - inner.left + (data.sideways ? BAR : 0));
    item.right = Math.max(half, PAD + inner.right);
    item.along = Math.max(box.along, inner.length + (data.sideways ? 0 : BAR));
    grow(lefts, box.axis, item.left - half);
    grow(rights, box.axis, item.right - half);
    grow(longer, Math.round(box.start + box.along / 2), item.along - box.along);
    return item;
  });
  const [left, right, taller] = [lefts, rights, longer].map(before);
  const stretched = (at) => at + left(at) + right(at) + (lefts.get(at) ?? 0);
  const across = (at) => stretched(at) - stretched(0);
  const along = (at) => at + taller(at);
  const ends = { left: across(diagram.left), right: across(diagram.right) };
  return { diagram, prefix, boxes, across, along, ...ends, length: along(diagram.length) };
}

function rounded(points) {
  let path = `M${points[0]}`;
  for (let i = 1; i < points.length - 1; i++) {
    const [from, corner, to] = points.slice(i - 1, i + 2);
    const gaps = [from, to].map((p) => Math.hypot(p[0] - corner[0], p[1] - corner[1]) || 1);
    const reach = Math.min(BEND, gaps[0] / 2, gaps[1] / 2);
    const near = (p, gap) => corner.map((c, axis) => c + ((p[axis] - c) * reach) / gap);
    path += `L${near(from, gaps[0])}Q${corner} ${near(to, gaps[1])}`;
  }
  return `${path}L${points.at(-1)}`;
}

function drawWire(parent, sheet, wire) {
  const [source, target] = [sheet.boxes[wire.source], sheet.boxes[wire.target]];
  const points = wire.points.map(([u, v]) => [sheet.across(u), sheet.along(v)]);
  points[0][1] = sheet.along(source.box.start) + source.along;
  const [u, v] = wire.points.at(-1);
  if (u !== target.box.axis) {
    const level = sheet.along(target.box.start) + v - target.box.start;
    const side = u > target.box.axis ? target.right : -target.left;
    points.at(-2)[1] = level;
    points[points.length - 1] = [sheet.across(target.box.axis) + side, level];
  }
  add(parent, "path", {
    class: wire.dashed ? "wire dashed" : "wire",
    d: rounded(points.map((point) => turned(...point))),
    "marker-end": target.box.along ? "url(#arrow)" : "none",
  });
}

function drawBox(parent, sheet, item) {
  const { box, inner } = item;
  const corner = turned(sheet.across(box.axis) - item.left, sheet.along(box.start));
  const [width, height] = turned(item.left + item.right, item.along);
  const group = add(parent, "g", { class: "box", transform: `translate(${corner})` });
  group.sheet = sheet;
  if (inner) add(group, "rect", { class: "frame", width, height, rx: 6 });
  const face = add(group, "g", {});
  if (inner) {
    add(face, "rect", { class: "bar", width, height: BAR, rx: 6, "data-key": box.step });
    add(face, "text", { class: "name", x: 8, y: 15 }, `− ${box.title}`);
    const origin = turned(item.left, data.sideways ? 0 : BAR);
    draw(add(group, "g", { transform: `translate(${origin})` }), inner);
  } else {
    face.innerHTML = box.svg;
  }
  if (box.inside !== null) {
    const states = { role: "button", tabindex: 0, "aria-expanded": Boolean(inner) };
    for (const [name, value] of Object.entries(states)) face.setAttribute(name, value);
    face.dataset.path = item.path;
  }
  const [x, y] = data.sideways ? [width + 6, item.left - 5] : [item.left + 6, height + 14];
  if (box.tail) add(group, "text", { class: "tail", x, y }, box.tail);
}

function draw(parent, sheet) {
  for (const wire of sheet.diagram.wires) drawWire(parent, sheet, wire);
  for (const item of sheet.boxes) drawBox(parent, sheet, item);
}

function redraw() {
  const sheet = measure(data.diagrams[data.first], data.prefix);
  view.replaceChildren();
  draw(add(view, "g", { transform: `translate(${turned(-sheet.left, 0)})` }), sheet);
  size = turned(sheet.right - sheet.left, sheet.length);
}

function move(x, y, scale) {
  Object.assign(camera, { x, y, scale });
  view.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
}

// `least` keeps the text readable, at the cost of showing only the start.
function fit(least = 0) {
  const { width, height } = canvas.getBoundingClientRect();
  const whole = Math.min((width - 2 * MARGIN) / size[0], (height - 2 * MARGIN) / size[1], 1.4);
  const scale = Math.max(whole, least, 1e-4);
  const centred = (room, length) => Math.max(MARGIN, (room - length * scale) / 2);
  move(centred(width, size[0]), centred(height, size[1]), scale);
}

// The box stays where it is on the screen.
function toggle(face) {
  const { path } = face.dataset;
  const old = face.getBoundingClientRect();
  if (!toggled.delete(path)) toggled.add(path);
  redraw();
  const again = view.querySelector(`[data-path="${CSS.escape(path)}"]`);
  const now = again.getBoundingClientRect();
  move(camera.x + old.x - now.x, camera.y + old.y - now.y, camera.scale);
  again.focus({ preventScroll: true });
}

function showFacts(element) {
  const key = element.closest("[data-key]") ?? element.querySelector(":scope[role] [data-key]");
  if (!key) return;
  const { diagram, prefix } = key.closest(".box").sheet;
  const facts = diagram.steps[key.dataset.key];
  const list = document.getElementById("facts");
  list.replaceChildren();
  for (const [name, value] of Object.entries({ ...facts, name: prefix + facts.name })) {
    const [term, detail] = ["dt", "dd"].map((tag) => list.appendChild(document.createElement(tag)));
    [term.textContent, detail.textContent, detail.dataset.fact] = [name, value, name];
  }
}

let drag = null;
canvas.addEventListener("pointerdown", (event) => {
  drag = { x: event.clientX, y: event.clientY, from: { ...camera }, target: event.target };
});
window.addEventListener("pointermove", (event) => {
  if (!drag) return;
  const [dx, dy] = [event.clientX - drag.x, event.clientY - drag.y];
  drag.moved ||= Math.hypot(dx, dy) > 4;
  if (drag.moved) move(drag.from.x + dx, drag.from.y + dy, camera.scale);
});
window.addEventListener("pointerup", () => {
  const face = drag && !drag.moved && drag.target.closest("[data-path]");
  drag = null;
  if (face) toggle(face);
});
canvas.addEventListener("pointerover", (event) => showFacts(event.target));
document.addEventListener("focusin", (event) => showFacts(event.target));
document.addEventListener("keydown", (event) => {
  if (!event.target.dataset.path || !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  toggle(event.target);
});
canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect();
    const [x, y] = [event.clientX - left, event.clientY - top];
    const pixels = event.deltaMode ? 30 * event.deltaY : event.deltaY;
    const scale = Math.min(8, Math.max(1e-4, camera.scale * Math.exp(-pixels / 500)));
    const ratio = scale / camera.scale;
    move(x + (camera.x - x) * ratio, y + (camera.y - y) * ratio, scale);
  },
  { passive: false },
);

function reset(open) {
  allOpen = open;
  toggled.clear();
  redraw();
  fit(0.8);
}
document.getElementById("open").disabled = !data.expandable;
document.getElementById("open").addEventListener("click", () => reset(true));
document.getElementById("fold").addEventListener("click", () => reset(false));
document.getElementById("fit").addEventListener("click", () => fit());
reset(data.expand);
