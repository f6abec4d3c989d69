// The data, and the charts of attempts.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLOURS = {
  succeeded: "#58b183", useful: "#58b183", loading: "#b9d98a", running: "#6aa5e8", idle: "#d5dae1", error: "#d7322b", bad_output: "#a8552a",
  timeout: "#e8a400", oom: "#8a3fc4", hang: "#e8710a", transient: "#16a3ad", node_lost: "#1c2430", node_fault: "#d6339b",
  preempted: "#2450b8", not_started: "#8b7d3a", cancelled: "#8d97a5", pruned: "#c9b18a",
};
const LEFT = 110, BINS = 40;
const attempts = data.attempts
  .map(([task, node, start, wall, cause, rank, gpu]) => ({ task, node, start, wall, cause: data.causes[cause], rank, gpu }))
  .sort((a, b) => a.start - b.start);
const tasks = data.tasks.map(([id, detail, state, tries], place) => ({ id, detail, state, tries, place }));
for (const attempt of attempts) if (!attempt.rank) tasks[attempt.task].last = attempt;
const successes = tasks.filter((task) => task.state === "succeeded").map((task) => task.last);
const span = attempts.reduce((end, attempt) => Math.max(end, attempt.start + attempt.wall), 0.001);

// Everything from the run reaches the page through textContent, never as markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function legend(parent, entries) {
  for (const [colour, label] of entries) {
    const entry = add(parent, "span");
    add(entry, "i").style.background = colour;
    entry.append(label);
  }
}

function drawTimeline() {
  const rows = data.nodes.map((name) => ({ name, ends: [] }));
  for (const attempt of attempts) {
    const ends = rows[attempt.node].ends, free = ends.findIndex((end) => end <= attempt.start + 0.002);
    attempt.lane = free < 0 ? ends.length : free;
    ends[attempt.lane] = attempt.start + attempt.wall;
  }
  const rowHeight = Math.max(Math.min(14, 16000 / rows.length), Math.min(72, 260 / (rows.length || 1)));
  [...rows].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true })).forEach((row, at) => (row.top = at * rowHeight));
  const canvas = byId("timeline"), { pen, plot } = surface(canvas, rows.length * rowHeight, timeAxis(span), null, { left: LEFT });
  for (const row of rows) {
    const isQuarantined = data.setAside.includes(row.name);
    pen.fillStyle = isQuarantined ? COLOURS.node_fault : "#1c2430";
    pen.fillText(row.name + (isQuarantined ? " (quarantined)" : ""), LEFT - 8, row.top + rowHeight / 2 + 2, LEFT - 10);
  }
  const box = (attempt) => {
    const row = rows[attempt.node], height = (rowHeight * 0.88) / row.ends.length, width = (attempt.wall / span) * plot;
    const smallest = attempt.cause === "succeeded" ? 0.7 : 2.5;
    return [LEFT + (attempt.start / span) * plot, row.top + attempt.lane * height,
      Math.max(width - (width > 4), smallest), Math.max(height - (height > 4), smallest)];
  };
  // Failures go on top, so that one among 100,000 still shows.
  const ordered = [...attempts].sort((a, b) => (a.cause !== "succeeded") - (b.cause !== "succeeded"));
  for (const attempt of ordered) {
    pen.fillStyle = COLOURS[attempt.cause];
    pen.fillRect(...(attempt.box = box(attempt)));
  }
  const under = ({ offsetX: x, offsetY: y }) =>
    ordered.findLast(({ box: [left, top, width, height] }) => x >= left && x <= left + width + 1 && y >= top && y <= top + height);
  canvas.onmousemove = (event) => {
    const attempt = under(event);
    if (attempt) byId("pointed").textContent = `${tasks[attempt.task].id}: ${attempt.cause}, ${human(attempt.wall)}`;
  };
  canvas.onclick = (event) => under(event) && findInTable(tasks[under(event).task]);
}

const countAxis = (count) => linearAxis(0, count || 1, { count: 3, isWhole: true, label: (value) => value.toLocaleString("en") });

function drawProgress() {
  const { pen, x, y } = surface(byId("progress"), 120, timeAxis(span), countAxis(tasks.length));
  pen.beginPath();
  pen.moveTo(x(0), y(0));
  successes.map((attempt) => attempt.start + attempt.wall).sort((a, b) => a - b).forEach((end, done) => {
    pen.lineTo(x(end), y(done));
    pen.lineTo(x(end), y(done + 1));
  });
  pen.lineTo(x(span), y(successes.length));
  pen.lineTo(x(span), y(0));
  pen.fillStyle = COLOURS.succeeded;
  pen.fill();
}

function drawHistogram(id, values, axisFor, whenEmpty) {
  if (!values.length) return byId(id)?.replaceWith(add(document.body, "p", whenEmpty, "quiet"));
  const across = axisFor(values), bins = new Array(BINS).fill(0);
  for (const value of values) bins[Math.min(BINS - 1, Math.floor(across.at(value) * BINS))]++;
  const { pen, plot, y } = surface(byId(id), 120, across, countAxis(most(bins)));
  pen.fillStyle = COLOURS.running;
  bins.forEach((count, bin) => count && pen.fillRect(56 + (bin * plot) / BINS, y(0), plot / BINS - 1, -Math.max(2, y(0) - y(count))));
}

function drawCharts() {
  byId("legend").replaceChildren();
  legend(byId("legend"), data.causes.map((cause) => [COLOURS[cause], cause]));
  drawTimeline();
  drawProgress();
  const walls = successes.map((attempt) => Math.max(attempt.wall, 0.001));
  const durations = (values) => logAxis(least(values), most(values), ROUND_TIMES, (value) => timeIn(value)(value));
  drawHistogram("durations", walls, durations, "No task has succeeded.");
  const loads = successes.map((attempt) => attempt.gpu).filter((load) => load !== null);
  drawHistogram("gpu", loads, () => linearAxis(0, 100, { label: (value) => `${value}%` }), "No GPU was sampled.");
}

function showTime() {
  for (const [kind, split] of Object.entries(data.time)) {
    const parts = [...["useful", "loading", "running", "idle"].map((name) => [name, split[`${name}_seconds`]]), ...Object.entries(split.lost_seconds)]
      .filter(([, seconds]) => seconds);
    if (!parts.length) continue;
    add(byId("time"), "p", `${kind.toUpperCase()} time`, "quiet");
    const bar = add(byId("time"), "div", "", "bar");
    for (const [name, seconds] of parts) Object.assign(add(bar, "div").style, { flex: seconds * 1000, background: COLOURS[name], minWidth: "2px" });
    legend(add(byId("time"), "div", "", "legend"), parts.map(([name, seconds]) => [COLOURS[name], `${name} ${human(seconds)}`]));
  }
}
