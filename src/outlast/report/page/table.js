// The table of tasks. A click on a column's name sorts by it, and another turns the order round.

const PAGE = 100, LONGEST_UNBROKEN = 24, NATURAL = new Intl.Collator("en", { numeric: true });
const urgency = (task) => ["failed", "running", "skipped", "waiting", "succeeded", "pruned"].indexOf(task.state) * 2 + (task.tries < 2);
const columns = [
  { name: "task", valueOf: (task) => task.id },
  ...data.params.map(({ name, values }) => ({ name, valueOf: (task) => values[task.place] })),
  { name: "state", valueOf: (task) => task.state, isState: true, before: data.statesBefore },
  ...data.metrics.map(({ name, values, isLowerBetter, before }) => (
    { name, valueOf: (task) => values[task.place], isNumeric: values.some(isNumber), startsHigh: !isLowerBetter, before })),
  { name: "attempts", valueOf: (task) => task.tries, isNumeric: true, startsHigh: true },
  { name: "time", valueOf: (task) => task.last?.wall ?? null, text: human, isNumeric: true, startsHigh: true },
  { name: "node", valueOf: (task) => (task.last ? data.nodes[task.last.node] : null) },
  ...(data.versions.length > 1 ? [{ name: "script", valueOf: (task) => (data.versionOf[task.place] ?? -1) + 1 || null }] : []),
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

// With --against, a value that differs has the other run's beside it.
function textOf(column, task) {
  const shown = (value) => (value === null ? "" : isNumber(value) ? (column.text || rounded)(value) : value);
  const own = shown(column.valueOf(task)), other = shown(column.before?.[task.place] ?? null);
  return other && other !== own ? `${own || "-"} (was ${other})` : own;
}

// The numbers are those of the table's column `script`.
function showVersions() {
  const counts = data.versions.map(() => 0);
  for (const place of data.versionOf) if (place !== null) counts[place]++;
  byId("versions").hidden = !counts.length;
  data.versions.slice(0, PAGE).forEach(([script, code], place) => {
    const details = Object.assign(add(byId("versions"), "details"), { open: counts.length <= 3 });
    add(details, "summary", `Script ${place + 1}: ${counts[place]} ${counts[place] > 1 ? "tasks" : "task"}${code && `, code ${code}`}`);
    add(details, "pre", script);
  });
  if (counts.length > PAGE) add(byId("versions"), "p", `and ${counts.length - PAGE} more`, "quiet");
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
      const text = textOf(column, task), plain = text.length <= LONGEST_UNBROKEN ? "short" : "";
      add(row, "td", text, column.isNumeric ? "number" : column.isState ? `short ${task.state}` : plain);
    }
  }
  byId("found").textContent = `${Math.min(count, found.length)} of ${found.length.toLocaleString("en")} shown`;
  Object.assign(byId("more"), { hidden: found.length <= count, onclick: () => showTasks(count * 2) });
}
