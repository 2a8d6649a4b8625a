// Error by layer. What is exact sits on a line of its own above the scale.
const SERIES = [
  { key: "accumulated_db", title: "Accumulated", colour: "var(--npu)", curve: true },
  { key: "own_db", title: "Own", colour: "var(--other)" },
  { key: "effect_db", title: "Effect", colour: "var(--held)" },
  { key: "quantization_db", title: "Quantization", colour: "var(--muted)", curve: true },
].filter(({ key }) => layers.some((layer) => layer[key] !== null));
const PLOT = { height: 250, left: 50, right: 14, exact: 30, top: 50, bottom: 226, ceiling: 100, floor: -20 };

function drawPlot() {
  const width = byId("plot").clientWidth;
  const levels = layers.flatMap((layer) => SERIES.map(({ key }) => number(layer[key]))).filter(Number.isFinite);
  const least = levels.reduce((a, b) => Math.min(a, b), 20);
  const most = levels.reduce((a, b) => Math.max(a, b), 60);
  const low = Math.max(PLOT.floor, Math.floor(least / 20) * 20);
  const high = Math.min(PLOT.ceiling, Math.ceil(most / 20) * 20);
  const pitch = (width - PLOT.left - PLOT.right) / layers.length;
  const x = (position) => PLOT.left + (position + 0.5) * pitch;
  const y = (level) => {
    if (level === Infinity) return PLOT.exact;
    const part = (Math.min(high, Math.max(low, level)) - low) / (high - low);
    return PLOT.bottom - part * (PLOT.bottom - PLOT.top);
  };

  const rule = (level, text) => [
    svg("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y(level), y2: y(level) }),
    svg("text", { class: "small", x: PLOT.left - 6, y: y(level) + 4, "text-anchor": "end" }, text),
  ];
  const axes = rule(Infinity, "exact");
  for (let level = low; level <= high; level += 20) axes.push(...rule(level, `${level} dB`));
  const every = Math.ceil(layers.length / 12 / 5) * (layers.length > 12 ? 5 : 1);
  for (let position = every - 1; position < layers.length; position += every)
    axes.push(svg("text", { class: "small", x: x(position), y: PLOT.height - 6, "text-anchor": "middle" }, position + 1));

  const radius = Math.max(1.6, Math.min(3.5, pitch / 2));
  const marks = SERIES.flatMap(({ key, colour, curve }) => {
    const points = layers.flatMap((layer, i) => (layer[key] === null ? [] : [[x(i), y(number(layer[key]))]]));
    if (curve) return [svg("polyline", { class: "curve", stroke: colour, points: points.join(" ") })];
    return [svg("g", { class: key, fill: colour }, points.map(([cx, cy]) => svg("circle", { cx, cy, r: radius })))];
  });
  const rings = layers.flatMap((layer, i) => {
    const level = number(layer.own_db ?? layer.accumulated_db);
    return culprits.has(layer.name) && level !== null ? [svg("circle", { class: "ring", cx: x(i), cy: y(level), r: 7 })] : [];
  });

  const cursor = svg("line", { class: "cursor", y1: PLOT.exact, y2: PLOT.bottom, visibility: "hidden" });
  const readout = svg("text", { class: "readout", x: PLOT.left, y: 13 });
  const positionOf = (event) => {
    const offset = event.clientX - byId("plot").getBoundingClientRect().left - PLOT.left;
    return Math.min(layers.length - 1, Math.max(0, Math.floor(offset / pitch)));
  };
  const onpointermove = (event) => {
    const position = positionOf(event);
    const layer = layers[position];
    fill(cursor, { x1: x(position), x2: x(position), visibility: "visible" }, []);
    const figures = SERIES.filter(({ key }) => layer[key] !== null).map(
      ({ key, title }) => `${title.toLowerCase()} ${decibels(layer[key], " dB")}`,
    );
    readout.textContent = `${position + 1}. ${layer.op} ${fit(layer.name, width / 2.5, "12px")}: ${figures.join(", ")}`;
  };
  const onclick = (event) => {
    const index = indexOf.get(layers[positionOf(event)].name);
    if (drawn.length && index !== undefined) jumpTo(index);
  };
  byId("plot").replaceChildren(
    svg("svg", { width, height: PLOT.height, onpointermove, onclick }, axes, cursor, marks, rings, readout),
  );
}

function startPlot() {
  if (!layers.length) return hideSection("accuracy");
  const entries = SERIES.map(({ colour, title }) => [colour, title]);
  byId("series").append(...legend(culprits.size ? [...entries, ["var(--bad)", "Culprit"]] : entries));
  drawPlot();
  addEventListener("resize", drawPlot);
}
