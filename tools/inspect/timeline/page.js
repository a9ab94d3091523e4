"use strict";
// files.py supplies the data. Times are in nanoseconds.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const LATE = "late entry";
const COLORS = {
  "trunk": "#4477aa", "experts": "#228833", "combine": "#66ccee", "plan": "#aa3377",
  "await plan": "#d0d0d0", "await rows": "#a8a8a8",
  "fetch": "#ee7733", "fill": "#ccbb44", "rows in": "#009988", "rows out": "#7755cc",
  "hand in": "#ee99aa", "hand on": "#997700", [LATE]: "#cc3311",
};
const LABEL_WIDTH = 150, AXIS_HEIGHT = 22, LINE_HEIGHT = 22, OVERVIEW_HEIGHT = 26, SHORTEST_VIEW = 500;

const steps = data.steps.map(([start, end, number, rows]) => ({ start, end, number, rows }));
const lines = data.tracks.flatMap((track) => track.lines.map((bars, index) => ({
  track,
  label: index ? "" : track.name,
  bars: bars.map(([activity, start, end, step, layer, bytes]) => ({ activity, start, end, step, layer, bytes })),
})));
const runEnd = Math.max(SHORTEST_VIEW, ...lines.map((line) => line.bars.at(-1).end));
let view = { start: 0, end: runEnd };

function duration(time) {
  const [scale, unit] = time >= 1e9 ? [1e9, "s"] : time >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${Number((time / scale).toPrecision(3))} ${unit}`;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// The first of the sorted bars or steps that ends after this time.
function firstAfter(items, time) {
  let low = 0;
  for (let high = items.length; low < high;) {
    const middle = (low + high) >> 1;
    if (items[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

function* inView(items) {
  for (let i = firstAfter(items, view.start); i < items.length && items[i].start < view.end; i++) yield items[i];
}

const plotWidth = () => Math.max($("#chart").clientWidth - LABEL_WIDTH, 1);
const xOf = (time, range = view) => LABEL_WIDTH + (time - range.start) / (range.end - range.start) * plotWidth();
const timeAt = (x, range = view) => range.start + (x - LABEL_WIDTH) / plotWidth() * (range.end - range.start);

function blank(canvas, width, height) {
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  pen.fillStyle = getComputedStyle(document.body).color;
  return pen;
}

const hatching = (() => {
  const pen = Object.assign(document.createElement("canvas"), { width: 5, height: 5 }).getContext("2d");
  pen.fillStyle = COLORS[LATE];
  for (let x = 0; x < 5; x++) for (const dy of [4, 5]) pen.fillRect(x, (dy + 5 - x) % 5, 1, 1);
  return pen.createPattern(pen.canvas, "repeat");
})();
const paintOf = (activity) => activity === LATE ? hatching : COLORS[activity];

function drawOverview() {
  const pen = blank($("#overview"), $("#overview").clientWidth, OVERVIEW_HEIGHT);
  const run = { start: 0, end: runEnd };
  const box = (range, top, height) => {
    const left = xOf(range.start, run);
    pen.fillRect(left, top, Math.max(xOf(range.end, run) - left - 1, 1), height);
  };
  pen.fillText(`Run of ${duration(runEnd)}`, 0, OVERVIEW_HEIGHT / 2);
  if (data.skipped) {
    const [left, right] = data.skipped.map((time) => xOf(time, run));
    if (right - left > 90) pen.fillText("not recorded", (left + right) / 2 - 36, OVERVIEW_HEIGHT / 2);
  }
  pen.fillStyle = "#888";
  for (const step of steps) box(step, 8, OVERVIEW_HEIGHT - 16);
  pen.fillStyle = "#4477aa88";
  box(view, 0, OVERVIEW_HEIGHT);
}

function drawChart() {
  const height = AXIS_HEIGHT + lines.length * LINE_HEIGHT, width = $("#chart").clientWidth;
  const pen = blank($("#chart"), width, height), ink = pen.fillStyle;
  const length = view.end - view.start, roughTick = length * 90 / plotWidth();
  const tick = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(roughTick))).find((n) => n >= roughTick);
  pen.fillText(`From ${(view.start / 1e6).toFixed(3)} ms`, 0, AXIS_HEIGHT / 2);
  for (let time = 0; time < length; time += tick) {
    const x = xOf(view.start + time);
    pen.fillStyle = ink;
    if (x < width - 60) pen.fillText(time ? `+${duration(time)}` : "0", x + 3, AXIS_HEIGHT / 2);
    pen.fillStyle = "#8884";
    pen.fillRect(x, 4, 1, height);
  }
  const pixelsPerTime = plotWidth() / length;
  lines.forEach((line, index) => {
    const top = AXIS_HEIGHT + index * LINE_HEIGHT, middle = top + LINE_HEIGHT / 2;
    pen.fillStyle = "#8884";
    if (line.label && !line.track.isLink) pen.fillRect(0, top, width, 1);
    pen.fillStyle = ink;
    pen.fillText(line.label.replace("->", "→"), line.track.isLink ? 12 : 0, middle, LABEL_WIDTH - 16);
    // A lone short bar should show, but a crowd of them should not pass for a busy link.
    const bars = [...inView(line.bars)], leastWidth = Math.min(0.7, plotWidth() / bars.length / 10);
    for (const bar of bars) {
      const start = Math.max(bar.start, view.start), left = LABEL_WIDTH + (start - view.start) * pixelsPerTime;
      const barWidth = (Math.min(bar.end, view.end) - start) * pixelsPerTime;
      pen.fillStyle = paintOf(bar.activity);
      pen.fillRect(left, top + 3, Math.max(barWidth, leastWidth), LINE_HEIGHT - 5);
      if (bar.activity === "trunk" && barWidth > 55) {
        pen.fillStyle = "white";
        pen.fillText(`layer ${bar.layer}`, left + 4, middle + 1);
      }
    }
  });
}

function showTotals() {
  $("tbody").replaceChildren();
  for (const track of data.tracks) {
    const total = { busy: 0, late: 0, waiting: 0, bytes: 0 };
    for (const line of lines.filter((each) => each.track === track)) {
      for (const bar of inView(line.bars)) {
        const time = Math.min(bar.end, view.end) - Math.max(bar.start, view.start);
        total[bar.activity === LATE ? "late" : bar.activity.startsWith("await") ? "waiting" : "busy"] += time;
        total.bytes += bar.bytes * time / Math.max(bar.end - bar.start, 1);
      }
    }
    const times = [total.busy, total.late, total.waiting].map((time) => time ? duration(time) : "");
    const traffic = total.bytes ? [size(total.bytes), (total.bytes / total.busy).toFixed(1)] : ["", ""];
    const row = $("tbody").insertRow();
    for (const text of [track.name.replace("->", "→"), ...times, ...traffic]) row.insertCell().textContent = text;
  }
  const shown = [...inView(steps)], step = shown[0];
  const one = step && `Step ${step.number}: ${step.rows} row${step.rows === 1 ? "" : "s"}`;
  $("#place").textContent = shown.length > 1 ? `Steps ${step.number} to ${shown.at(-1).number}` : one ?? "";
}

function show(start, end) {
  const length = Math.min(Math.max(end - start, SHORTEST_VIEW), runEnd);
  start = Math.min(Math.max(start, 0), runEnd - length);
  view = { start, end: start + length };
  drawOverview();
  drawChart();
  showTotals();
}

const currentStep = () => Math.min(firstAfter(steps, (view.start + view.end) / 2), steps.length - 1);

function showStep(index) {
  index = Math.min(Math.max(index, 0), steps.length - 1);
  if (index < 0) return show(0, runEnd);
  const { start, end } = steps[index];
  show(start, end);
}

function zoom(factor, fixed) {
  if (factor < 1 && view.end - view.start <= SHORTEST_VIEW) return;
  show(fixed - (fixed - view.start) * factor, fixed + (view.end - fixed) * factor);
}

function barAt(event) {
  const line = lines[Math.floor((event.offsetY - AXIS_HEIGHT) / LINE_HEIGHT)];
  if (!line || event.offsetX < LABEL_WIDTH) return undefined;
  const under = (slack) => {
    const bar = line.bars[firstAfter(line.bars, timeAt(event.offsetX - slack))];
    return bar && bar.start <= timeAt(event.offsetX + slack) ? bar : undefined;
  };
  return under(0) ?? under(2);
}

function showTip(event) {
  const bar = barAt(event), tip = $("#tip");
  tip.hidden = !bar;
  if (!bar) return;
  const time = bar.end - bar.start;
  const traffic = bar.bytes ? `\n${size(bar.bytes)} at ${(bar.bytes / Math.max(time, 1)).toFixed(1)} GB/s` : "";
  tip.textContent = `${bar.activity}: ${duration(time)}\nstep ${bar.step}, layer ${bar.layer}${traffic}`;
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${event.clientY + 14}px`;
}

$("#chart").addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom(event.deltaY > 0 ? 1.25 : 0.8, timeAt(Math.max(event.offsetX, LABEL_WIDTH)));
}, { passive: false });
$("#chart").onpointerdown = (event) => event.target.setPointerCapture(event.pointerId);
$("#chart").onpointermove = (event) => {
  const shift = timeAt(0) - timeAt(event.movementX);
  if (event.buttons) show(view.start + shift, view.end + shift);
  showTip(event);
};
$("#chart").onpointerleave = () => { $("#tip").hidden = true; };
$("#chart").ondblclick = (event) => {
  const chosen = barAt(event);
  if (!chosen) return;
  const bars = lines.flatMap((line) => line.bars)
    .filter((bar) => bar.step === chosen.step && bar.layer === chosen.layer);
  show(Math.min(...bars.map((bar) => bar.start)), Math.max(...bars.map((bar) => bar.end)));
};
$("#overview").onclick = (event) => showStep(firstAfter(steps, timeAt(event.offsetX, { start: 0, end: runEnd })));
$("#previous").onclick = () => showStep(currentStep() - 1);
$("#next").onclick = () => showStep(currentStep() + 1);
$("#all").onclick = () => show(0, runEnd);
onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
  if (factor) zoom(factor, (view.start + view.end) / 2);
  $({ ArrowLeft: "#previous", ArrowRight: "#next" }[event.key] ?? "#none")?.click();
};
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => show(view.start, view.end);

document.title = $("h1").textContent = `Timeline of ${data.title}`;
$("#description").textContent = data.description;
for (const activity of Object.keys(COLORS)) {
  if (!lines.some((line) => line.bars.some((bar) => bar.activity === activity))) continue;
  const entry = $("#legend").appendChild(document.createElement("span")), swatch = document.createElement("canvas");
  const pen = blank(swatch, 16, 12);
  pen.fillStyle = paintOf(activity);
  pen.fillRect(0, 0, 16, 12);
  entry.append(swatch, activity);
}
showStep(0);
