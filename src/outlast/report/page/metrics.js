// The chosen metric: a curve for each task, and its last value against each parameter.

const LEADER_COLOURS = ["#2563b0", "#d9730d", "#23794a", "#8a3fc4", "#16a3ad"], OTHERS = "#9aa5b480", MOST_NAMES = 12;
const isNumber = (value) => typeof value === "number";
const plotted = data.metrics.filter((metric) => metric.values.some(isNumber));

function showMetrics() {
  byId("metrics").hidden = !plotted.length;
  for (const metric of plotted) add(byId("metric"), "option", metric.name);
  byId("metric").onchange = byId("log").onchange = drawMetric;
  drawMetric();
}

function drawMetric() {
  const metric = plotted[byId("metric").selectedIndex], box = byId("curves-box");
  if (!metric) return;
  const fits = (value) => isNumber(value) && (value > 0 || !byId("log").checked), sign = metric.isLowerBetter ? 1 : -1;
  const ranked = tasks.filter((task) => fits(metric.values[task.place]))
    .sort((a, b) => sign * (metric.values[a.place] - metric.values[b.place]));
  const leaders = ranked.filter((task) => task.state !== "pruned").slice(0, LEADER_COLOURS.length);
  const ofItsState = { failed: `${COLOURS.error}90`, pruned: COLOURS.pruned };
  const colourOf = (task) => LEADER_COLOURS[leaders.indexOf(task)] || ofItsState[task.state] || OTHERS;
  const layerOf = (task) => (leaders.includes(task) ? leaders.length - leaders.indexOf(task) : 0); // the best on top
  const varied = data.params.filter((param) => new Set(ranked.map((task) => param.values[task.place])).size > 1);
  const curves = metric.curves.map(([place, points]) => ({ task: tasks[place], points: points.filter(([, value]) => fits(value)) }))
    .filter(({ points }) => points.length).sort((a, b) => layerOf(a.task) - layerOf(b.task));
  box.hidden = !curves.length;
  box.parentNode.replaceChildren(box);
  const canvases = varied.map((param) => Object.assign(add(add(box.parentNode, "div"), "canvas"), { role: "img", ariaLabel: `${metric.name} against ${param.name}` }));
  if (curves.length) drawCurves(metric, curves, colourOf);
  varied.forEach((param, place) => drawAgainst(canvases[place], metric, param, [...ranked].reverse(), colourOf));
  byId("leaders").replaceChildren();
  add(byId("leaders"), "span", metric.isLowerBetter ? "Lowest:" : "Highest:", "quiet");
  legend(byId("leaders"), leaders.map((task) => [colourOf(task), `${task.id} ${rounded(metric.values[task.place])}`]));
  if (ranked.some((task) => task.state === "pruned")) legend(byId("leaders"), [[COLOURS.pruned, "pruned"]]);
}

const valueAxis = (values) => (byId("log").checked ? logAxis : linearAxis)(least(values), most(values));

function drawCurves(metric, curves, colourOf) {
  const points = curves.flatMap((curve) => curve.points), steps = points.map(([step]) => step);
  const across = linearAxis(least(steps), most(steps), { isWhole: steps.every(Number.isInteger) });
  const { pen, x, y } = surface(byId("curves"), 190, across, valueAxis(points.map(([, value]) => value)), { title: "step" });
  for (const { task, points } of curves) {
    pen.beginPath();
    for (const [step, value] of points) pen.lineTo(x(step), y(value));
    Object.assign(pen, { strokeStyle: colourOf(task), lineWidth: LEADER_COLOURS.includes(colourOf(task)) ? 1.8 : 1 }).stroke();
    if (task.state === "pruned") cross(pen, x(points.at(-1)[0]), y(points.at(-1)[1]));
  }
  nameOnPointing(byId("curves"), metric, curves.flatMap(({ task, points }) => points.map(([step, value]) => [x(step), y(value), task, value])));
}

// Where a pruned trial was stopped.
function cross(pen, left, top) {
  pen.beginPath();
  for (const side of [-3, 3]) {
    pen.moveTo(left - 3, top - side);
    pen.lineTo(left + 3, top + side);
  }
  Object.assign(pen, { strokeStyle: "#9c7c45", lineWidth: 1.2 }).stroke();
}

// A few values each get a place of their own, spelt as in the recipe. Many numbers get a scale.
function parameterAxis(texts) {
  const distinct = [...new Set(texts)].sort(compare), numbers = distinct.map(asNumber);
  if (distinct.length > MOST_NAMES / 2 && numbers.every(isNumber)) {
    const [low, high] = [least(numbers), most(numbers)];
    const axis = low > 0 && high / low >= 100 && !numbers.every(Number.isInteger) ? logAxis(low, high) : linearAxis(low, high, { count: 4 });
    return { ...axis, at: (value) => axis.at(Number(value)) };
  }
  const places = new Map(distinct.map((text, place) => [text, (place + 0.5) / distinct.length]));
  const named = distinct.filter((_, place) => place % Math.ceil(distinct.length / (MOST_NAMES / 2)) === 0);
  return { at: (text) => places.get(text), ticks: named.map((text) => [text, text.length > 14 ? `\u2026${text.slice(-13)}` : text]) };
}

function drawAgainst(canvas, metric, param, worstFirst, colourOf) {
  const own = worstFirst.filter((task) => param.values[task.place] !== null), valueOf = (task) => metric.values[task.place];
  const texts = own.map((task) => param.values[task.place]);
  const dimension = data.searches.flatMap((search) => search.space).find(({ name }) => name === param.name);
  const across = (dimension && rangeAxis(dimension, texts)) || parameterAxis(texts);
  const { pen, x, y } = surface(canvas, 190, across, valueAxis(own.map(valueOf)), { title: param.name });
  const dots = own.map((task) => [x(param.values[task.place]), y(valueOf(task)), task, valueOf(task)]);
  for (const [left, top, task] of dots) {
    pen.beginPath();
    pen.arc(left, top, 3.5, 0, 2 * Math.PI);
    Object.assign(pen, { fillStyle: colourOf(task) }).fill();
  }
  nameOnPointing(canvas, metric, dots);
}

function nameOnPointing(canvas, metric, dots, caption = "named") {
  const nearest = ({ offsetX, offsetY }) => {
    const distance = ([left, top]) => Math.hypot(left - offsetX, top - offsetY);
    const dot = dots.reduce((a, b) => (distance(b) <= distance(a) ? b : a), [Infinity, 0]);
    return distance(dot) < 12 ? dot : null;
  };
  canvas.onmousemove = (event) => {
    const dot = nearest(event);
    if (dot) byId(caption).textContent = `${dot[2].id}: ${metric.name} ${rounded(dot[3])}`;
  };
  canvas.onclick = (event) => nearest(event) && findInTable(nearest(event)[2]);
}
