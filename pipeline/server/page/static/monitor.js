// The live monitor. The server gives totals; speeds and shares are the differences between two polls.

import { request } from "./api.js";
import { element, find, number, sleep } from "./dom.js";

const POLL_MS = 1000;
const CHART_POINTS = 61;
const speeds = Array(CHART_POINTS).fill(0);

const percent = (part, whole) => `${number(whole ? (100 * part) / whole : 0)}%`;
const size = (bytes) =>
  bytes < 2 ** 30 ? `${number(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30, 1)} GiB`;
const sum = (values) => values.reduce((a, b) => a + b, 0);

function legendItem(color, label, value) {
  return element("li", {}, element("i", { className: color }), label, element("b", {}, value));
}

/** A stacked bar and its legend. `parts` is a list of {label, color, value}. */
function showBar(section, title, note, parts, format) {
  const shown = parts.filter(({ value }) => value > 0);
  const bar = element("div", { className: "bar" });
  for (const { color, value } of shown) {
    bar.appendChild(element("i", { className: color })).style.flexGrow = value;
  }
  const legend = shown.map(({ color, label, value }) => legendItem(color, label, format(value)));
  const heading = element("h2", {}, title, element("span", {}, note));
  section.replaceChildren(heading, bar, element("ul", { className: "legend" }, ...legend));
}

function showMemory(section, title, parts) {
  section.hidden = parts.length === 0;
  showBar(section, title, size(sum(parts.map(({ value }) => value))), parts, size);
}

function showSpeeds(now, before) {
  const speed = (phase) => {
    const seconds = now[phase].seconds - (before?.[phase].seconds ?? 0);
    return seconds > 0 ? (now[phase].tokens - (before?.[phase].tokens ?? 0)) / seconds : 0;
  };
  for (const phase of ["decode", "prefill"]) {
    // While the engine idles, the last speed stays up.
    if (speed(phase)) find(`#${phase}-speed`).value = number(speed(phase), speed(phase) < 100 ? 1 : 0);
  }
  speeds.shift();
  speeds.push(before ? speed("decode") : 0);
  const top = Math.max(1, ...speeds);
  const points = speeds.map((value, x) => `${x},${31 - (29 * value) / top}`).join(" ");
  find("#speed-chart polyline").setAttribute("points", points);
  find("#speed-chart polygon").setAttribute("points", `0,32 ${points} ${CHART_POINTS - 1},32`);
}

function showTiers(now, before) {
  const recent = now.lookups.map((tier, i) => ({
    ...tier,
    value: tier.value - (before?.lookups[i].value ?? 0),
  }));
  const total = sum(recent.map(({ value }) => value));
  if (!total && before) return;
  const note = !total ? "no request yet" : before ? "latest tokens" : "since the start";
  showBar(find("#tiers"), "Where experts ran", note, recent, (value) => percent(value, total));
}

function showDisk({ disk, lookups }) {
  find("#disk").hidden = disk.bytes === 0;
  find("#disk-share").value = percent(disk.lookups, sum(lookups.map(({ value }) => value)));
  find("#disk-bytes").value = size(disk.bytes);
  find("#disk-wait").value = `${number(disk.wait_s, 1)} s`;
}

function showCache({ layers, experts, holders, cells }) {
  const canvas = find("#cache-map");
  const holderOf = Uint8Array.from(atob(cells), (letter) => letter.charCodeAt(0));
  const styles = getComputedStyle(canvas);
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  const [width, height] = [canvas.width / experts, canvas.height / layers];
  const gap = Math.min(width, height) >= 4 ? 1 : 0;
  const legend = holders.map(({ label, color }, holder) => {
    let count = 0;
    context.fillStyle = styles.getPropertyValue(`--${color}`);
    holderOf.forEach((each, cell) => {
      if (each !== holder) return;
      context.fillRect(
        (cell % experts) * width,
        Math.floor(cell / experts) * height,
        width - gap,
        height - gap,
      );
      count++;
    });
    return count ? [legendItem(color, label, percent(count, holderOf.length))] : [];
  });
  find("#cache .legend").replaceChildren(...legend.flat());

  const shape = `${layers} layers × ${experts} experts`;
  if (!canvas.matches(":hover")) find("#cache-cell").textContent = shape;
  canvas.onmouseleave = () => (find("#cache-cell").textContent = shape);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const index = (offset, length, count) =>
      Math.min(count - 1, Math.max(0, Math.floor((offset / length) * count)));
    const [layer, expert] = [
      index(offsetY, canvas.clientHeight, layers),
      index(offsetX, canvas.clientWidth, experts),
    ];
    const { label } = holders[holderOf[layer * experts + expert]];
    find("#cache-cell").textContent = `layer ${layer}, expert ${expert}: ${label}`;
  };
}

function show(now, before) {
  find("#model").textContent = now.model;
  find("#device").textContent = now.device;
  find("#running").value = now.running;
  find("#waiting").value = now.waiting;
  find("#kv").value = percent(now.used_kv_pages, now.kv_pages);
  showSpeeds(now, before);
  showTiers(now, before);
  showDisk(now);
  showMemory(find("#vram"), "VRAM", now.vram);
  showMemory(find("#ram"), "RAM", now.ram);
  showCache(now.cache);
}

export async function startMonitor() {
  let before = null;
  for (; ; await sleep(POLL_MS)) {
    if (document.hidden) continue;
    const now = await request("page/monitor").then(
      (reply) => reply.json(),
      () => null,
    );
    const state = !now ? "offline" : now.running ? "busy" : "ready";
    Object.assign(find("#state"), { textContent: state, className: state });
    if (now) show(now, before);
    before = now;
  }
}
