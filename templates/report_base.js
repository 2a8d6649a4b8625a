// Names from a model reach the page as text nodes alone. Nothing here parses HTML.
const { explanation, comparison, profile, picture, notes } = JSON.parse(
  document.getElementById("data").textContent,
);
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// JSON has no infinity, so it arrives as text.
const NOT_FINITE = { inf: Infinity, "-inf": -Infinity, nan: NaN };
const number = (value) => (typeof value === "string" ? NOT_FINITE[value] : (value ?? null));
const whole = (value) => value.toLocaleString("en-US");
const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
const brief = (value) => String(Number(number(value).toPrecision(3)));
const megabytes = (bytes) => (bytes / 1e6).toFixed(2);

function percent(share) {
  if (share === 0 || share === 1) return `${share * 100}%`;
  return share < 0.001 ? "<0.1%" : share > 0.999 ? ">99.9%" : `${(share * 100).toFixed(1)}%`;
}

function decibels(value, unit = "") {
  const level = number(value);
  if (level === Infinity) return "exact";
  return (level === -Infinity ? "-inf" : level.toFixed(1)) + unit;
}

const legend = (entries) =>
  entries.map(([colour, text]) => html("span", {}, html("i", { style: `background:${colour}` }), text));

const ROWS_AT_ONCE = 200;

// A column is a title and a `value` of a row, with `format` for numbers or `show` for an element.
function table(id, title, rows, columns, { sortBy = null, descending = false, caption = "" } = {}) {
  if (!rows.length) return byId(id).remove();
  columns = columns.filter((column) => rows.some((row) => column.value(row) !== null));
  const text = (column, row) => {
    const value = column.value(row);
    return value === null ? "" : column.format ? column.format(value) : String(value);
  };
  const words = new Map(rows.map((r) => [r, columns.map((c) => text(c, r)).join(" ").toLowerCase()]));
  const align = (column) => (column.format ? { class: "number" } : {});
  let sorted = columns.find((column) => column.title === sortBy);
  let limit = ROWS_AT_ONCE;

  function order(first, second) {
    const [a, b] = [sorted.value(first), sorted.value(second)];
    if (a === null || b === null) return (a === null) - (b === null); // Blanks go last either way.
    const sign = sorted.format ? (a > b) - (a < b) : a.localeCompare(b, "en", { numeric: true });
    return descending ? -sign : sign;
  }

  function update() {
    const wanted = filter.value.toLowerCase().split(/\s+/);
    const kept = rows.filter((row) => wanted.every((word) => words.get(row).includes(word)));
    if (sorted) kept.sort(order);
    const cell = (column, row) => html("td", align(column), column.show?.(row) ?? text(column, row));
    body.replaceChildren(
      ...kept.slice(0, limit).map((row) => html("tr", {}, columns.map((c) => cell(c, row)))),
    );
    const direction = descending ? "descending" : "ascending";
    heads.forEach((head, i) => head.setAttribute("aria-sort", columns[i] === sorted ? direction : "none"));
    const shown = Math.min(limit, kept.length);
    tally.textContent = (shown < rows.length ? `${whole(shown)} of ` : "") + count(rows.length, "row");
    more.hidden = shown === kept.length;
  }

  const heads = columns.map((column) => {
    const onclick = () => {
      descending = sorted === column && !descending;
      sorted = column;
      update();
    };
    return html("th", align(column), html("button", { onclick }, column.title));
  });
  const showAll = () => {
    limit = Infinity;
    update();
  };
  const label = `Filter ${title}`;
  const filter = html("input", { type: "search", placeholder: "Filter", "aria-label": label, oninput: update });
  const more = html("button", { onclick: showAll }, "Show all");
  const [body, tally] = [html("tbody"), html("span", { class: "muted tally" })];
  byId(id).append(
    html("div", { class: "bar" }, html("h2", {}, title), html("span", { class: "muted" }, caption), tally, more, filter),
    html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, heads)), body)),
  );
  update();
}
