// The table of tasks. A click on a column's name sorts by it, and another turns the order round.

const PAGE = 100, NATURAL = new Intl.Collator("en", { numeric: true });
const urgency = (task) => ["failed", "running", "skipped", "waiting", "succeeded"].indexOf(task.state) * 2 + (task.tries < 2);
const columns = [
  { name: "task", valueOf: (task) => task.id },
  ...data.params.map(({ name, values }) => ({ name, valueOf: (task) => values[task.place] })),
  { name: "state", valueOf: (task) => task.state, isState: true },
  ...data.metrics.map(({ name, values, isLowerBetter }) => (
    { name, valueOf: (task) => values[task.place], isNumeric: values.some(isNumber), startsHigh: !isLowerBetter })),
  { name: "attempts", valueOf: (task) => task.tries, isNumeric: true, startsHigh: true },
  { name: "time", valueOf: (task) => task.last?.wall ?? null, text: human, isNumeric: true, startsHigh: true },
  { name: "node", valueOf: (task) => (task.last ? data.nodes[task.last.node] : null) },
];
let sorted = [...tasks].sort((a, b) => urgency(a) - urgency(b));

// A parameter is text, but 1e-4 is less than 3e-3.
function asNumber(value) {
  return isNumber(value) ? value : /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(value) && Number.isFinite(Number(value)) ? Number(value) : null;
}

function compare(a, b) {
  const [first, second] = [asNumber(a), asNumber(b)];
  if (first === null && second === null) return NATURAL.compare(a, b);
  return first === null ? 1 : second === null ? -1 : first - second;
}

function textOf(column, task) {
  const value = column.valueOf(task);
  return value === null ? "" : isNumber(value) ? (column.text || rounded)(value) : value;
}

function showColumns() {
  for (const column of columns) {
    const cell = add(byId("columns"), "th", "", column.isNumeric ? "number" : "");
    add(cell, "button", column.name).onclick = () => sortBy(column, cell);
  }
  byId("search").oninput = () => showTasks(PAGE);
}

function sortBy(column, cell) {
  const isDescending = cell.ariaSort ? cell.ariaSort === "ascending" : Boolean(column.startsHigh);
  for (const other of byId("columns").cells) other.removeAttribute("aria-sort");
  cell.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  const keyed = sorted.map((task) => [asNumber(column.valueOf(task)) ?? column.valueOf(task), task]);
  keyed.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : compare(a, b) * (isDescending ? -1 : 1)));
  sorted = keyed.map(([, task]) => task);
  showTasks(PAGE);
}

function findInTable(task) {
  byId("search").value = task.id;
  showTasks(PAGE);
  byId("search").scrollIntoView();
}

function showTasks(count) {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = sorted.filter((task) => words.every((word) => {
    task.text ??= [...columns.map((column) => textOf(column, task)), task.detail].join(" ").toLowerCase();
    return task.text.includes(word);
  }));
  byId("tasks").replaceChildren();
  for (const task of found.slice(0, count)) {
    const row = add(byId("tasks"), "tr"), name = add(row, "td", task.detail ? "" : task.id);
    if (task.detail) {
      const details = Object.assign(add(name, "details"), { open: task.state === "failed" });
      add(details, "summary", task.id);
      add(details, "pre", task.detail);
    }
    for (const column of columns.slice(1)) {
      add(row, "td", textOf(column, task), column.isNumeric ? "number" : column.isState ? task.state : "");
    }
  }
  byId("found").textContent = `${Math.min(count, found.length)} of ${found.length.toLocaleString("en")} shown`;
  Object.assign(byId("more"), { hidden: found.length <= count, onclick: () => showTasks(count * 2) });
}
