// A search: each trial's result with the best so far, and its values as parallel coordinates.

const BEST = LEADER_COLOURS[0], AXIS_TOP = 22, AXIS_BOTTOM = 206, GOOD_SHARE = 0.2;

function showSearches() {
  byId("searches").hidden = !data.searches.some((search) => trialsOf(search).length);
  for (const search of data.searches) add(byId("search-name"), "option", search.name);
  byId("search-name").onchange = drawSearch;
  drawSearch();
}

// Those that have ended with a number.
function trialsOf(search) {
  const results = data.metrics.find(({ name }) => name === search.metric)?.values ?? [];
  return search.trials.map(([place, number, values]) => ({ task: tasks[place], number, values, result: results[place] }))
    .filter(({ task, result }) => isNumber(result) && ["succeeded", "pruned"].includes(task.state));
}

function drawSearch() {
  if (byId("searches").hidden) return;
  const search = data.searches[byId("search-name").selectedIndex], trials = trialsOf(search), sign = search.isLowerBetter ? 1 : -1;
  const ranked = trials.filter(({ task }) => task.state === "succeeded").sort((a, b) => sign * (a.result - b.result));
  const good = new Set(ranked.slice(0, Math.ceil(ranked.length * GOOD_SHARE)));
  const colourOf = (trial) => (trial === ranked[0] ? BEST : good.has(trial) ? "#6aa5e8" : trial.task.state === "pruned" ? `${COLOURS.pruned}90` : OTHERS);
  const bestLast = [...trials.filter(({ task }) => task.state === "pruned"), ...[...ranked].reverse()];
  const up = resultAxis(trials.map(({ result }) => result));
  drawBestSoFar(search, trials, bestLast, up, colourOf);
  drawCoordinates(search, bestLast, up, colourOf);
  byId("search-legend").replaceChildren();
  legend(byId("search-legend"), [[BEST, "best"], ["#6aa5e8", "best fifth"], [OTHERS, "others"], [COLOURS.pruned, "pruned, at its last value"]]);
}

// Results that span several powers of ten would otherwise hide the good ones in one line.
function resultAxis(results) {
  if (!results.length) return linearAxis(0, 1);
  const [low, high] = [least(results), most(results)];
  return (low > 0 && high / low >= 100 ? logAxis : linearAxis)(low, high);
}

// The axis of a `log`, `uniform` or `int` parameter, which takes in any trial of an earlier, wider space. Null for choices.
function rangeAxis({ scale, low = 0, high = 0 }, texts) {
  const numbers = texts.map(asNumber);
  if (scale === "choices" || !numbers.every(isNumber)) return null;
  [low, high] = [least([low, ...numbers]), most([high, ...numbers])];
  const axis = scale === "log" && low > 0 ? logAxis(low, high) : linearAxis(low, high, { count: 4, isWhole: scale === "int" });
  return { ...axis, at: (value) => axis.at(Number(value)) };
}

function drawBestSoFar(search, trials, bestLast, up, colourOf) {
  const canvas = byId("best-so-far"), last = most([1, ...trials.map(({ number }) => number)]);
  const { pen, x, y } = surface(canvas, 190, linearAxis(0, last, { isWhole: true }), up, { title: `${search.metric} of each trial, and the best so far` });
  let best = null;
  pen.beginPath();
  for (const { number, result } of trials.filter(({ task }) => task.state === "succeeded")) {
    pen.lineTo(x(number), y(best ?? result));
    best = (search.isLowerBetter ? Math.min : Math.max)(best ?? result, result);
    pen.lineTo(x(number), y(best));
  }
  if (best !== null) pen.lineTo(x(last), y(best));
  Object.assign(pen, { strokeStyle: BEST, lineWidth: 1.8 }).stroke();
  for (const trial of bestLast) {
    if (trial.task.state === "pruned") {
      cross(pen, x(trial.number), y(trial.result));
    } else {
      pen.beginPath();
      pen.arc(x(trial.number), y(trial.result), 3.5, 0, 2 * Math.PI);
      Object.assign(pen, { fillStyle: colourOf(trial) }).fill();
    }
  }
  const dots = trials.map(({ task, number, result }) => [x(number), y(result), task, result]);
  nameOnPointing(canvas, { name: search.metric }, dots, "trial-named");
}

function drawCoordinates(search, bestLast, up, colourOf) {
  const canvas = byId("coordinates"), { pen } = surface(canvas, 206, { at: () => 0, ticks: [] }, null);
  const axes = search.space.map((dimension, place) => {
    const valueOf = (trial) => trial.values[place], texts = bestLast.map(valueOf).filter((text) => text !== null);
    return { name: dimension.name, valueOf, ...(rangeAxis(dimension, texts) || parameterAxis([...dimension.choices, ...texts].map(String))) };
  }).concat({ name: search.metric, valueOf: (trial) => trial.result, ...up });
  const gap = (canvas.clientWidth - 80) / (axes.length - 1), x = (place) => 50 + place * gap;
  const y = (axis, value) => AXIS_BOTTOM - axis.at(value) * (AXIS_BOTTOM - AXIS_TOP), dots = [];
  for (const trial of bestLast) {
    pen.beginPath();
    axes.forEach((axis, place) => {
      if (axis.valueOf(trial) === null) return;
      dots.push([x(place), y(axis, axis.valueOf(trial)), trial.task, trial.result]);
      pen.lineTo(...dots.at(-1).slice(0, 2));
    });
    Object.assign(pen, { strokeStyle: colourOf(trial), lineWidth: colourOf(trial) === BEST ? 2.5 : 1 }).stroke();
  }
  axes.forEach((axis, place) => {
    Object.assign(pen, { fillStyle: "#1c2430", strokeStyle: "white", lineWidth: 3, textAlign: "center" });
    pen.fillRect(x(place), AXIS_TOP, 1, AXIS_BOTTOM - AXIS_TOP);
    pen.fillText(axis.name, x(place), 11, Math.min(gap - 4, place === axes.length - 1 ? 58 : 98));
    pen.textAlign = "right";
    for (const [value, text] of axis.ticks) {
      for (const draw of [pen.strokeText, pen.fillText]) draw.call(pen, text, x(place) - 4, y(axis, value) + 4, 46);
    }
  });
  nameOnPointing(canvas, { name: search.metric }, dots, "trial-named");
}
