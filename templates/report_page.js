// The figures, findings and tables.
const CAUSES_SHOWN = 3;
const CULPRITS_SHOWN = 4;

function showFigures() {
  const figure = (value, text) => html("div", { class: "figure" }, html("b", {}, value), html("span", { class: "muted" }, text));
  const onCpu = nodes.filter((node) => !node.partition).length;
  const estimates = (profile?.partitions ?? []).map((partition) => partition.estimate).filter(Boolean);
  const totals = (comparison?.outputs ?? []).map((y) => number(y.total_db)).filter((level) => level !== null);
  const cycles = estimates.reduce((sum, estimate) => sum + estimate.cycles, 0);
  fill(byId("figures"), {}, [
    figure(percent(explanation.share), "of the arithmetic is on the NPU"),
    figure(count(explanation.partitions.length, "partition"), `${whole(onCpu)} of ${count(nodes.length, "node")} on the CPU`),
    comparison && figure(decibels(comparison.sqnr_db, " dB"), "against the CPU provider"),
    totals.length > 0 && figure(decibels(Math.min(...totals), " dB"), "in all, against the float model"),
    estimates.length > 0 && figure(`${brief(cycles / 1e6)} M cycles`, `the compiler's estimate for ${profile.soc}`),
  ]);
  byId("target").textContent = `on QNN ${explanation.backend.toUpperCase()}` + (explanation.soc ? ` (${explanation.soc})` : "");
}

function showFindings() {
  const add = (kind, title, ...content) =>
    byId("findings").append(html("p", { class: `finding ${kind}` }, html("b", {}, `${title} `), ...content));
  const links = (names, shown) => [
    ...names.slice(0, shown).flatMap((name, i) => [i ? ", " : "", nodeLink(name)]),
    names.length > shown && ` and ${whole(names.length - shown)} more`,
  ];
  const names = (group) => group.map((layer) => layer.name);
  if (comparison?.culprits.length) {
    const several = comparison.culprits.length > 1;
    const gain = `${decibels(comparison.sqnr_db, " dB")} to ${decibels(comparison.sqnr_without_culprits_db, " dB")}`;
    add("bad", several ? "Culprits:" : "Culprit:", links(names(comparison.culprits), CULPRITS_SHOWN),
      `. With ${several ? "them" : "it"} on the CPU, the real model goes from ${gain}.`,
      html("details", {}, html("summary", { class: "muted" }, "The option for that"), html("code", {}, `cpu_nodes=${comparison.cpu_nodes.join(",")}`)));
  }
  if (comparison?.suspects.length)
    add("warn", "Wrong alone, but not confirmed:", links(names(comparison.suspects), CULPRITS_SHOWN));
  if (comparison?.quantization_culprits.length)
    add("warn", "Quantization adds most error at:", links(names(comparison.quantization_culprits), CULPRITS_SHOWN));
  for (const cause of explanation.causes.filter((c) => c.stage !== "option").slice(0, CAUSES_SHOWN)) {
    const held = cause.followers.length > 0 && `, holding back ${count(cause.followers.length, "node")}`;
    add("cpu", `${cause.op} is on the CPU:`, links(cause.nodes, 1), held, ` (${percent(cause.share)} of the arithmetic): ${cause.reason}. `,
      html("span", { class: "muted" }, cause.fix));
  }
  for (const trap of explanation.traps) add("warn", "Warning:", trap.message);
  const beyond = layers.filter((layer) => layer.beyond_half);
  if (beyond.length) add("warn", "Values beyond half precision:", links(names(beyond), 2));
  for (const note of new Set([notes, explanation.notes, comparison?.notes ?? []].flat()))
    add("", "Note:", note);
}

function showTables() {
  const words = (title, key) => ({ title, value: (row) => row[key] });
  const amount = (title, key, format = whole) => ({ title, value: (row) => number(row[key]), format });
  const named = (title) => ({ ...words(title, "name"), show: (row) => nodeLink(row.name, row.index) });
  const op = words("Op", "op");
  const numbered = (rows) => rows.map((row, i) => ({ ...row, position: i + 1 }));
  const flags = (layer) =>
    [culprits.has(layer.name) && "culprit", layer.beyond_half && "beyond half precision", !layer.partition && "CPU"]
      .filter(Boolean).join(", ") || null;

  table("layers", "Layers", numbered(layers), [
    amount("#", "position"), named("Layer"), op,
    amount("Own dB", "own_db", decibels), amount("Own steps", "own_steps"), amount("Effect dB", "effect_db", decibels),
    amount("Accumulated dB", "accumulated_db", decibels), amount("Quantization dB", "quantization_db", decibels),
    amount("Largest value", "peak", brief), { title: "Flags", value: flags },
  ], { sortBy: "Effect dB" });
  table("outputs", "Outputs", comparison?.outputs ?? [], [
    words("Output", "name"), amount("Total dB", "total_db", decibels), amount("Quantization dB", "quantization_db", decibels),
    amount("Backend dB", "sqnr_db", decibels), amount("Max error", "max_abs_error", brief),
  ], { sortBy: "Backend dB" });

  const causes = explanation.causes.map((c) => ({ ...c, name: c.nodes[0], own: c.nodes.length, held: c.followers.length }));
  table("causes", "Why nodes are on the CPU", causes, [
    amount("Arithmetic", "share", percent), op, named("First node"), amount("Nodes", "own"), amount("Held back", "held"),
    words("Reason", "reason"), words("Fix", "fix"),
  ]);
  table("nodes", "Nodes", numbered(nodes).map((node, index) => ({ ...node, index })), [
    amount("#", "position"), named("Node"), op, { title: "Runs on", value: (node) => node.partition ?? "CPU" },
    amount("Arithmetic", "share", percent), words("Reason", "reason"), words("Root cause", "cause"),
  ]);

  if (!profile?.partitions.length) return hideSection("cost");
  const partitions = profile.partitions;
  const ownNotes = profile.notes.filter((note) => !explanation.notes.includes(note));
  fill(byId("cost"), {}, ownNotes.map((note) => html("p", { class: "muted" }, note)));
  table("estimates", "Estimated cost", partitions.flatMap((p) => (p.estimate ? [{ ...p, ...p.estimate }] : [])), [
    words("Partition", "name"), amount("QNN ops", "qnn_ops"), amount("Cycles", "cycles"), amount("Low", "cycles_low"),
    amount("High", "cycles_high"), amount("Microseconds", "microseconds"), amount("MB read", "bytes_read", megabytes),
    amount("MB written", "bytes_written", megabytes), amount("Uncosted ops", "uncosted_ops"),
  ], { sortBy: "Cycles", descending: true, caption: `The compiler's model of ${profile.soc}, not a measurement.` });
  table("times", "Time by node", profile.nodes, [
    amount("Share", "share", percent), amount(profile.unit === "cycles" ? "Cycles" : "Microseconds", "time"), named("Node"), op,
    words("Partition", "partition"), { title: "QNN ops", value: (node) => node.qnn_ops.join(", ") },
  ], { sortBy: "Share", descending: true, caption: profile.emulated ? "These times are the emulator's, and say nothing about a device." : "" });
}

showFigures();
showFindings();
startGraph();
startPlot();
showTables();
