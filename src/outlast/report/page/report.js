"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLOURS = {
  succeeded: "#58b183", useful: "#58b183", running: "#6aa5e8", idle: "#d5dae1", error: "#d7322b", bad_output: "#a8552a",
  timeout: "#e8a400", oom: "#8a3fc4", hang: "#e8710a", transient: "#16a3ad", node_lost: "#1c2430", node_fault: "#d6339b",
  preempted: "#2450b8", not_started: "#8b7d3a", cancelled: "#8d97a5",
};
const LEFT = 110, PAGE = 100;
const attempts = data.attempts
  .map(([task, node, start, wall, cause, rank, gpu]) => ({ task, node, start, wall, cause: data.causes[cause], rank, gpu }))
  .sort((a, b) => a.start - b.start);
const tasks = data.tasks.map(([id, metrics, detail, state, tries]) => ({ id, metrics, detail, state, tries }));
for (const attempt of attempts) if (!attempt.rank) tasks[attempt.task].last = attempt;
const successes = tasks.filter((task) => task.state === "succeeded").map((task) => task.last);
const span = attempts.reduce((end, attempt) => Math.max(end, attempt.start + attempt.wall), 0.001);

// Everything from the run reaches the page through textContent, never as markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function human(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"], [1, "s"]].find(([size]) => seconds >= size * (size > 1 ? 2 : 1))
    || (seconds ? [0.001, "ms"] : [1, "s"]);
  return Number((seconds / size).toPrecision(3)) + unit;
}

function legend(parent, entries) {
  for (const [name, label] of entries) {
    const entry = add(parent, "span");
    add(entry, "i").style.background = COLOURS[name];
    entry.append(label);
  }
}

function surface(id, height, labelAt, left) {
  const canvas = byId(id), width = canvas.clientWidth, scale = height > 8000 ? 1 : devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: (height + 22) * scale });
  const pen = canvas.getContext("2d"), plot = width - left - 24;
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textAlign = "center";
  for (let step = 0; step <= 5; step++) {
    pen.fillStyle = "#eceff3";
    pen.fillRect(left + (plot * step) / 5, 0, 1, height);
    pen.fillStyle = "#5b6675";
    pen.fillText(labelAt(step / 5), left + (plot * step) / 5, height + 15);
  }
  pen.textAlign = "right";
  return { canvas, pen, plot };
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
  const { canvas, pen, plot } = surface("timeline", rows.length * rowHeight, (share) => human(share * span), LEFT);
  for (const row of rows) {
    const isSetAside = data.setAside.includes(row.name);
    pen.fillStyle = isSetAside ? COLOURS.node_fault : "#1c2430";
    pen.fillText(row.name + (isSetAside ? " (set aside)" : ""), LEFT - 8, row.top + rowHeight / 2 + 2, LEFT - 10);
  }
  const box = (attempt) => {
    const row = rows[attempt.node], height = (rowHeight * 0.88) / row.ends.length, width = (attempt.wall / span) * plot;
    const least = attempt.cause === "succeeded" ? 0.7 : 2.5;
    return [LEFT + (attempt.start / span) * plot, row.top + attempt.lane * height,
      Math.max(width - (width > 4), least), Math.max(height - (height > 4), least)];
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
  canvas.onclick = (event) => {
    const attempt = under(event);
    if (!attempt) return;
    byId("search").value = tasks[attempt.task].id;
    showTasks(PAGE);
    byId("search").scrollIntoView();
  };
}

function drawProgress() {
  const { pen, plot } = surface("progress", 120, (share) => human(share * span), 56);
  pen.fillText(tasks.length.toLocaleString("en"), 50, 10);
  pen.fillText("0", 50, 120);
  pen.beginPath();
  pen.moveTo(56, 120);
  const level = (count) => 120 - (count / tasks.length) * 116;
  successes.map((attempt) => attempt.start + attempt.wall).sort((a, b) => a - b).forEach((end, done) => {
    pen.lineTo(56 + (end / span) * plot, level(done));
    pen.lineTo(56 + (end / span) * plot, level(done + 1));
  });
  pen.lineTo(56 + plot, level(successes.length));
  pen.lineTo(56 + plot, 120);
  pen.fillStyle = COLOURS.succeeded;
  pen.fill();
}

function drawHistogram(id, shares, labelAt, whenEmpty) {
  if (!shares.length) return byId(id)?.replaceWith(add(document.body, "p", whenEmpty, "quiet"));
  const { pen, plot } = surface(id, 120, labelAt, 56), bins = new Array(40).fill(0);
  for (const share of shares) bins[Math.min(39, Math.floor(share * 40))]++;
  const most = Math.max(...bins);
  pen.fillText(most.toLocaleString("en"), 50, 10);
  pen.fillStyle = COLOURS.running;
  bins.forEach((count, bin) => count && pen.fillRect(56 + (bin * plot) / 40, 120, plot / 40 - 1, -Math.max(2, (count / most) * 116)));
}

function drawCharts() {
  drawTimeline();
  drawProgress();
  const walls = successes.map((attempt) => Math.max(attempt.wall, 0.001));
  const low = walls.reduce((a, b) => Math.min(a, b), Infinity) * 0.9, high = walls.reduce((a, b) => Math.max(a, b), 0) * 1.1;
  const shares = walls.map((wall) => Math.log(wall / low) / Math.log(high / low));
  drawHistogram("durations", shares, (share) => human(low * (high / low) ** share), "No task has succeeded.");
  const loads = successes.filter((attempt) => attempt.gpu !== null).map((attempt) => attempt.gpu / 100);
  drawHistogram("gpu", loads, (share) => `${Math.round(share * 100)}%`, "No GPU was sampled.");
}

function showTime() {
  for (const [kind, split] of Object.entries(data.time)) {
    const parts = [...["useful", "running", "idle"].map((name) => [name, split[`${name}_seconds`]]), ...Object.entries(split.lost_seconds)]
      .filter(([, seconds]) => seconds);
    if (!parts.length) continue;
    add(byId("time"), "p", `${kind.toUpperCase()} time`, "quiet");
    const bar = add(byId("time"), "div", "", "bar");
    for (const [name, seconds] of parts) Object.assign(add(bar, "div").style, { flex: seconds * 1000, background: COLOURS[name], minWidth: "2px" });
    legend(add(byId("time"), "div", "", "legend"), parts.map(([name, seconds]) => [name, `${name} ${human(seconds)}`]));
  }
}

const urgency = (task) => ["failed", "running", "skipped", "waiting", "succeeded"].indexOf(task.state) * 2 + (task.tries < 2);
const sorted = [...tasks].sort((a, b) => urgency(a) - urgency(b));

function showTasks(count) {
  const words = byId("search").value.toLowerCase().split(/\s+/), nodeOf = (task) => (task.last ? data.nodes[task.last.node] : "");
  const found = sorted.filter((task) => {
    task.text ??= [task.id, task.state, nodeOf(task), task.metrics, task.detail].join(" ").toLowerCase();
    return words.every((word) => task.text.includes(word));
  });
  byId("tasks").replaceChildren();
  for (const task of found.slice(0, count)) {
    const row = add(byId("tasks"), "tr"), name = add(row, "td", task.detail ? "" : task.id);
    if (task.detail) {
      const details = Object.assign(add(name, "details"), { open: task.state === "failed" });
      add(details, "summary", task.id);
      add(details, "pre", task.detail);
    }
    add(row, "td", task.state, task.state);
    for (const text of [task.tries, nodeOf(task), task.last ? human(task.last.wall) : "", task.metrics]) add(row, "td", text);
  }
  byId("found").textContent = `${Math.min(count, found.length)} of ${found.length.toLocaleString("en")} shown`;
  Object.assign(byId("more"), { hidden: found.length <= count, onclick: () => showTasks(count * 2) });
}

legend(byId("legend"), data.causes.map((cause) => [cause, cause]));
showTime();
showTasks(PAGE);
drawCharts();
byId("search").oninput = () => showTasks(PAGE);
addEventListener("resize", drawCharts);
