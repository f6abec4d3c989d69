// Numbers for people, and axes whose ticks are round. An axis has `at`, from a value to 0..1, and `ticks`.

function rounded(value) {
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e12) return String(value);
  if (size >= 1000 && size < 1e12) return String(Math.round(value));
  const short = Number(value.toPrecision(4));
  return size < 1e-3 || size >= 1e12 ? short.toExponential() : String(short);
}

const UNITS = [[86400, "d"], [3600, "h"], [60, "m"], [1, "s"]];

function human(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size * (size > 1 ? 2 : 1)) || (seconds ? [0.001, "ms"] : [1, "s"]);
  return Number((seconds / size).toPrecision(3)) + unit;
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((times) => times * power).find((step) => step >= least * 0.999);
}

function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-9), count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: Math.min(count, 20) }, (_, place) => Number(((first + place) * step).toPrecision(12)));
}

function linearAxis(low, high, { count = 5, isWhole = false, label = null } = {}) {
  if (!(high - low > Math.abs(high) * 1e-9)) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const step = Math.max(roundStep((high - low) / count), isWhole ? 1 : 0);
  [low, high] = [Math.floor(low / step + 1e-9) * step, Math.ceil(high / step - 1e-9) * step];
  const text = label || ((value) => (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e7) ? value.toExponential() : String(value)));
  return { at: (value) => (value - low) / (high - low), ticks: multiples(low, high, step).map((value) => [value, text(value)]) };
}

function logAxis(low, high, candidates = null, label = rounded) {
  const first = Math.floor(Math.log10(low)), decades = Math.ceil(Math.log10(high)) - first + 1;
  const within = decades > 3 ? [1] : [1, 2, 5];
  candidates ??= Array.from({ length: decades }, (_, place) => within.map((times) => Number(`${times}e${first + place}`))).flat();
  low = candidates.findLast((value) => value <= low) ?? low;
  high = candidates.find((value) => value >= high && value > low) ?? Math.max(high, low * 2);
  const shown = candidates.filter((value) => value >= low && value <= high), every = Math.ceil(shown.length / 7);
  const ticks = shown.filter((_, place) => place % every === 0).map((value) => [value, label(value)]);
  return { at: (value) => Math.log(value / low) / Math.log(high / low), ticks };
}

const ROUND_TIMES = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
  .concat([1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60), [1, 2, 3, 6, 12].map((hours) => hours * 3600))
  .concat([1, 2, 5, 10, 20, 50, 100].map((days) => days * 86400));

function timeIn(step) {
  const [size, unit] = UNITS.find(([size]) => step >= size) || [1, "s"];
  return (seconds) => Number((seconds / size).toPrecision(6)) + unit;
}

function timeAxis(span) {
  const step = ROUND_TIMES.find((step) => step >= span / 7) || roundStep(span / 7), label = timeIn(step);
  return { at: (value) => value / span, ticks: multiples(0, span, step).map((value) => [value, label(value)]) };
}

// Sizes a canvas and draws its axes. It returns a pen, and the functions from values to pixels.
function surface(canvas, height, across, up, { left = 56, title = "" } = {}) {
  const width = canvas.clientWidth, scale = height > 8000 ? 1 : devicePixelRatio, top = up ? 8 : 0;
  Object.assign(canvas, { width: width * scale, height: (height + (title ? 38 : 22)) * scale });
  const pen = canvas.getContext("2d"), plot = width - left - 24;
  const x = (value) => left + across.at(value) * plot, y = (value) => height - up.at(value) * (height - top);
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  const mark = (line, text, ...place) => {
    pen.fillStyle = "#eceff3";
    pen.fillRect(...line);
    pen.fillStyle = "#5b6675";
    pen.fillText(text, ...place);
  };
  pen.textAlign = "center";
  const isCrowded = most(across.ticks.map(([, text]) => pen.measureText(text).width)) + 4 > plot / across.ticks.length;
  const room = (isCrowded ? 2 : 1) * plot / across.ticks.length; // crowded labels take turns on two lines
  across.ticks.forEach(([value, text], place) => {
    mark([x(value), top, 1, height - top], text, x(value), height + (isCrowded ? 11 + 10 * (place % 2) : 15), room);
  });
  pen.fillText(title, left + plot / 2, height + 34, plot);
  pen.textAlign = "right";
  for (const [value, text] of up ? up.ticks : []) mark([left, y(value), plot, 1], text, left - 6, y(value) + 4, left - 8);
  return { pen, plot, x, y };
}

const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
