// The graph: a strip of every node, an overview of blocks, one open block, and one node's details.
const nodes = explanation.nodes;
const layers = comparison?.layers ?? [];
const layerOf = new Map(layers.flatMap((layer) => layer.nodes.map((name) => [name, layer])));
const timeOf = new Map((profile?.nodes ?? []).map((node) => [node.name, node]));
const causeOf = new Map(explanation.causes.flatMap((c) => c.nodes.map((name) => [name, c])));
const culprits = new Set((comparison?.culprits ?? []).flatMap((layer) => layer.nodes));
const blocks = picture?.blocks ?? [];
const drawn = blocks.flatMap((block) => block.nodes);
const blockOf = new Map(blocks.flatMap((block, b) => block.nodes.map((index) => [index, b])));
const largestTime = [...timeOf.values()].reduce((most, node) => Math.max(most, node.share), 0);

// One ONNX node can be several of the provider's. Its name leads to the one that does most.
const indexOf = new Map();
nodes.forEach((node, index) => {
  const known = indexOf.get(node.name);
  if (known === undefined || node.share > nodes[known].share) indexOf.set(node.name, index);
});

// Each way of colouring has its legend, and the position in it of a node.
const step = (value, limits) => (value === null ? 3 : limits.filter((limit) => value >= limit).length);
const COLOURINGS = {
  placement: {
    legend: [["npu", "NPU"], ["cpu", "CPU: refused"], ["held", "CPU: held back by another node"]],
    of: (node) => (node.partition ? 0 : node.cause === null && node.stage !== "cost" ? 1 : 2),
  },
};
if (comparison) {
  COLOURINGS["own error"] = {
    legend: [["bad", "under 30 dB"], ["held", "under 50 dB"], ["npu", "50 dB or more"], ["edge", "not measured"]],
    of: (node) => step(number(layerOf.get(node.name)?.own_db), [30, 50]),
  };
}
if (largestTime) {
  COLOURINGS[profile.emulated ? "emulator time" : "time"] = {
    legend: [["npu", "fast"], ["held", "a tenth of the slowest"], ["bad", "half of the slowest"], ["edge", "not measured"]],
    of: (node) => step(timeOf.get(node.name)?.share ?? null, [largestTime / 10, largestTime / 2]),
  };
}

const view = { block: 0, node: null, zoom: null };
const colouring = () => COLOURINGS[byId("colour").value];
const colourName = (index) => colouring().legend[colouring().of(nodes[index])][0];
const blockTitle = (b) => `Block ${b + 1}`;

const ruler = document.createElement("canvas").getContext("2d");
const FONT = getComputedStyle(document.body).fontFamily;

// Shortens a name to a width. A path is told apart by its end, and any other name by its start.
function fit(name, width, font) {
  ruler.font = `${font} ${FONT}`;
  const letters = [...name];
  const isPath = name.split(/[/.]/).length > 2;
  let text = name;
  for (let kept = Math.min(letters.length, width / 3); kept > 1 && ruler.measureText(text).width > width; kept--)
    text = isPath ? `…${letters.slice(1 - kept).join("")}` : `${letters.slice(0, kept - 1).join("")}…`;
  return text;
}

function box(kind, [, x, y, width, height], colour, hint, act, ...content) {
  const attributes = {
    class: `box ${kind}`,
    transform: `translate(${x} ${y})`,
    style: `--colour: var(--${colour})`,
    role: "button",
    tabindex: 0,
    onclick: act,
    onkeydown: (event) => event.key === "Enter" && act(),
  };
  const frame = svg("rect", { class: "frame", x: -width / 2, y: -height / 2, width, height, rx: 6 });
  return svg("g", attributes, svg("title", {}, hint), frame, ...content);
}

const culpritMark = ([, , , width, height]) => {
  const [x, y] = [width / 2 - 3, 3 - height / 2];
  return [svg("circle", { class: "mark", cx: x, cy: y, r: 9 }), svg("text", { x, y: y + 4 }, "!")];
};

function nodeBox(place) {
  const index = Number(place[0].slice(1));
  const node = nodes[index];
  return box(
    index === view.node ? "node selected" : "node", place, colourName(index), node.name, () => select(index),
    svg("text", { class: "title", y: -3 }, fit(node.op, place[3] - 12, "600 12px")),
    svg("text", { class: "small", y: 12 }, fit(node.name, place[3] - 12, "11px")),
    culprits.has(node.name) && culpritMark(place),
  );
}

function neighbourBox(place) {
  const b = Number(place[0].slice(1));
  const text = `${place[0][0] === "i" ? "from" : "to"} ${blockTitle(b).toLowerCase()}`;
  return box("neighbour", place, "edge", blocks[b].scope, () => openBlock(b), svg("text", { class: "small", y: 4 }, text));
}

function blockBox(place) {
  const b = Number(place[0].slice(1));
  const members = blocks[b].nodes;
  const share = members.reduce((sum, index) => sum + nodes[index].share, 0);
  const heaviest = nodes[members.reduce((most, i) => (nodes[i].share > nodes[most].share ? i : most))];
  const width = (place[3] - 20) / members.length;
  const ticks = members.map((index, i) =>
    svg("rect", {
      x: 10 - place[3] / 2 + i * width, y: 13, width, height: 6,
      fill: `var(--${colourName(index)})`, "shape-rendering": "crispEdges",
    }),
  );
  const title = `${b + 1}. ${fit(blocks[b].scope || heaviest.name, place[3] - 44, "600 12px")}`;
  return box(
    b === view.block ? "group selected" : "group", place, "edge", `${blockTitle(b)}, around ${heaviest.name}`, () => openBlock(b),
    svg("text", { class: "title", y: -9 }, title),
    svg("text", { class: "small", y: 6 }, `${count(members.length, "node")}, ${percent(Math.min(share, 1))} of the work`),
    ticks,
    members.some((index) => culprits.has(nodes[index].name)) && culpritMark(place),
  );
}

function edgePath([from, to, d]) {
  const ends = [from, to].filter((end) => end[0] === "n").map((end) => Number(end.slice(1)));
  const crosses = ends.length === 2 && nodes[ends[0]].partition !== nodes[ends[1]].partition;
  return svg("path", { d, class: `edge${crosses ? " crossing" : ends.includes(view.node) ? " near" : ""}` });
}

function drawLayout(pane, layout, zoom) {
  const [width, height] = layout.size;
  const makers = { n: nodeBox, b: blockBox, i: neighbourBox, o: neighbourBox };
  const arrow = svg(
    "marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" },
    svg("path", { d: "M0 0L8 4L0 8z", fill: "var(--edge)" }),
  );
  const hadFocus = pane.contains(document.activeElement);
  pane.replaceChildren(
    svg(
      "svg", { viewBox: `0 0 ${width} ${height}`, width: width * zoom, height: height * zoom },
      pane.id === "block" && arrow,
      layout.edges.map(edgePath),
      layout.boxes.map((place) => makers[place[0][0]](place)),
    ),
  );
  if (hadFocus) pane.querySelector(".selected")?.focus({ preventScroll: true });
}

// Shrinks a wide block to fit, but never so far that it cannot be read.
const zoomNow = () =>
  view.zoom ?? Math.max(0.75, Math.min(1, (byId("block").clientWidth - 44) / blocks[view.block].size[0]));

function drawGraph() {
  byId("legend").replaceChildren(...legend(colouring().legend.map(([c, text]) => [`var(--${c})`, text])));
  drawLayout(byId("overview"), picture.overview, 1);
  drawLayout(byId("block"), blocks[view.block], zoomNow());
  const strip = byId("strip");
  strip.width = Math.min(drawn.length, 16384);
  const [pen, style] = [strip.getContext("2d"), getComputedStyle(strip)];
  const colours = new Map(colouring().legend.map(([c]) => [c, style.getPropertyValue(`--${c}`)]));
  drawn.forEach((index, i) => {
    pen.fillStyle = colours.get(colourName(index));
    pen.fillRect(Math.floor((i * strip.width) / drawn.length), 0, 1, 1);
  });
}

// Scrolls the pane, and not the page, until what is selected can be seen.
function reveal(pane) {
  const target = pane.querySelector(".selected") ?? pane.querySelector(".box");
  const [outer, inner] = [pane.getBoundingClientRect(), target.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom)
    pane.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  if (inner.left < outer.left || inner.right > outer.right)
    pane.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
}

const openBlock = (b) => select(blocks[b].nodes[0]);

function select(index) {
  view.node = index;
  // Q and DQ nodes are not drawn, so the block is that of the next node.
  view.block = blockOf.get(drawn.find((other) => other >= index) ?? drawn.at(-1));
  drawGraph();
  drawDetails(nodes[index]);
  reveal(byId("overview"));
  reveal(byId("block"));
}

function jumpTo(index) {
  select(index);
  byId("graph").scrollIntoView({ block: "nearest" });
}

function nodeLink(name, index = indexOf.get(name)) {
  if (!drawn.length || index === undefined) return name;
  return html("button", { class: "link", onclick: () => jumpTo(index) }, name);
}

function drawDetails(node) {
  const [layer, time] = [layerOf.get(node.name), timeOf.get(node.name)];
  const level = (value) => number(value) !== null && decibels(value, " dB");
  const facts = [
    ["Op", node.op],
    ["Runs on", node.partition ? `NPU, in ${node.partition}` : "CPU"],
    ["Reason", node.reason],
    ["Root cause", node.cause !== null && nodeLink(node.cause)],
    ["Fix", !node.partition && causeOf.get(node.cause ?? node.name)?.fix],
    ["Arithmetic", percent(node.share)],
    ["Verdict", culprits.has(node.name) && "a culprit, confirmed on the real model"],
    ["Own error", level(layer?.own_db)],
    ["Effect", level(layer?.effect_db)],
    ["Accumulated", level(layer?.accumulated_db)],
    ["Quantization", level(layer?.quantization_db)],
    ["Largest value", layer && brief(layer.peak) + (layer.beyond_half ? ", beyond half precision" : "")],
    ["Tensor", layer?.tensor],
    [profile?.emulated ? "Emulator time" : "Time", time && percent(time.share)],
    ["QNN ops", time?.qnn_ops.join(", ")],
    ["For options", node.provider_name !== node.name && node.provider_name],
  ];
  const rows = facts.filter(([, value]) => value).flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);
  byId("details").replaceChildren(html("h3", {}, node.name), html("dl", {}, rows));
}

function findNext(event) {
  const wanted = event.target.value.trim().toLowerCase();
  if (event.key !== "Enter" || !wanted) return;
  const found = drawn.filter((index) => `${nodes[index].name} ${nodes[index].op}`.toLowerCase().includes(wanted));
  event.target.setCustomValidity(found.length ? "" : "No node has that name or op.");
  if (event.target.reportValidity()) select(found.find((index) => index > view.node) ?? found[0]);
}

function startGraph() {
  if (!drawn.length) return hideSection("graph");
  byId("colour").append(...Object.keys(COLOURINGS).map((name) => html("option", {}, name)));
  byId("colour").onchange = drawGraph;
  byId("find").onkeydown = findNext;
  byId("overview").hidden = blocks.length === 1;
  byId("strip").onclick = (event) => {
    const place = Math.floor((event.offsetX / event.target.clientWidth) * drawn.length);
    select(drawn[Math.min(Math.max(place, 0), drawn.length - 1)]);
  };
  for (const [id, factor] of [["zoom-in", 1.25], ["zoom-out", 0.8]]) {
    byId(id).onclick = () => {
      view.zoom = Math.min(2, Math.max(0.2, zoomNow() * factor));
      select(view.node);
    };
  }
  const causes = explanation.causes.filter((cause) => cause.stage !== "option");
  select(indexOf.get(comparison?.culprits[0]?.name ?? causes[0]?.nodes[0]) ?? drawn[0]);
}

function hideSection(id) {
  byId(id).hidden = document.querySelector(`nav a[href="#${id}"]`).hidden = true;
}
