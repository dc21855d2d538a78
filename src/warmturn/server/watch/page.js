"use strict";
// Text reaches the document only as text nodes. The CSP makes any use of innerHTML throw.

const CLASSES = { full: "full KV", window: "window KV", recurrent: "recurrent" };
const opened = new Set(); // the sessions whose tables are shown
let timer, latest, shown;

const $ = (selector) => document.querySelector(selector);
const sum = (values) => Object.values(values).reduce((a, b) => a + b, 0);
const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, all) => (all ? `${((100 * part) / all).toFixed(1)}%` : "–");
const label = (name) => CLASSES[name] ?? name.replace("_", " ");
const title = (session) => session.name || `Session ${session.id}`;
const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
const listed = (parts) =>
  Object.entries(parts).map(([name, n]) => `${count(n)} ${label(name)}`).join(", ") || "0";

function seconds(time) {
  if (time == null) return "–";
  return time < 1 ? `${Math.round(time * 1000)} ms` : `${time.toFixed(1)} s`;
}

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${+(size / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

function swatch(name, style = {}) {
  const node = make("i");
  Object.assign(node.style, { background: `var(--${name}, var(--soft))` }, style);
  return node;
}

function keys(parts, format, ...first) {
  const key = ([name, n]) => make("span", swatch(name), `${label(name)} ${format(n)}`);
  return make("div.keys", ...first, ...Object.entries(parts).filter(([, n]) => n).map(key));
}

function bar(parts, whole) {
  const piece = ([name, n]) => swatch(name, { width: `max(${n ? 2 : 0}px, ${(100 * n) / whole}%)` });
  return make("div.bar", ...Object.entries(parts).map(piece));
}

function fill(selector, nodes, otherwise) {
  $(selector).replaceChildren(...(nodes.length ? nodes : [make("p.empty", otherwise)]));
}

function totals(data) {
  const restored = sum(data.restored), computed = sum(data.computed);
  const fresh = (data.computed.new ?? 0) + (data.computed.last_token ?? 0);
  const waits = data.sessions.flatMap((session) => session.turns.map((turn) => turn.first_token));
  const sorted = waits.filter((wait) => wait != null).sort((a, b) => a - b);
  const at = (share) => seconds(sorted[Math.ceil(share * sorted.length) - 1]);
  const tile = (name, value, note) =>
    make("div.card", make("small", name), make("b", value), make("small", note));
  return [
    tile("Hit rate", percent(restored, restored + computed), `over ${plural(data.requests, "request")}`),
    tile("Tokens restored", count(restored), `of ${count(restored + computed)} in prompts`),
    tile("Tokens computed", count(computed), `${count(computed - fresh)} of them in misses`),
    tile("First token, median", at(0.5), `${at(0.9)} at the 90th percentile`),
  ];
}

function column(turn, tallest) {
  const parts = [...Object.entries(turn.restored), ...Object.entries(turn.computed)];
  const node = make("div.turn", ...parts.map(([name, n]) => swatch(name, { flexGrow: n })));
  node.style.height = `${(100 * turn.prompt) / tallest}%`;
  node.title =
    `Turn ${turn.number}: ${plural(turn.prompt, "token")}\nRestored: ${listed(turn.restored)}\n` +
    `Computed: ${listed(turn.computed)}${turn.changed ? `\nChanged in ${turn.changed}` : ""}`;
  return node;
}

function table(turns) {
  const row = (cell, texts) => make("tr", ...texts.map((text) => make(cell, text)));
  const head = ["Turn", "Time", "Prompt", "Matched", "Restored", "Computed", "First token", "Reply"];
  const rows = turns.map((turn) =>
    row("td", [
      turn.number, clock(turn.started), count(turn.prompt), count(turn.matched),
      listed(turn.restored), listed(turn.computed) + (turn.changed ? `; in ${turn.changed}` : ""),
      seconds(turn.first_token), `${count(turn.reply)} (${label(turn.outcome)})`,
    ]),
  );
  return make("div.scroll", make("table", row("th", head), ...rows));
}

function session(one) {
  const { turns } = one, prompts = turns.map((turn) => turn.prompt);
  const restored = sum(turns.map((turn) => sum(turn.restored)));
  const about = make(
    "div",
    make("bdi.name", title(one)),
    make("small", `${one.subagent ? "Sub-agent, " : ""}${plural(one.count, "turn")}`),
    make("small", `${count(prompts.at(-1))} tokens, ${percent(restored, sum(prompts))} hit`),
  );
  const chart = make("div.turns", ...turns.map((turn) => column(turn, Math.max(...prompts))));
  const summary = make("summary", about, chart), node = make("details.session", summary);
  summary.id = `session-${one.id}`;
  const show = () => node.replaceChild(table(turns), node.lastChild);
  node.append(make("div"));
  node.open = opened.has(one.id);
  if (node.open) show();
  summary.addEventListener("click", () => {
    if (!opened.delete(one.id)) opened.add(one.id), show();
  });
  return node;
}

function tier({ name, held, capacity }) {
  const used = make("small", `${bytes(sum(held))} of ${bytes(capacity)}`);
  const head = make("div.row", make("span.name", name), used);
  return make("div.tier", head, bar(held, capacity), keys(held, bytes));
}

function miss(one) {
  const { turn } = one, cost = make("b", count(one.lost));
  const when = make("small", `turn\u00a0${turn.number}`);
  const node = make("div.miss", make("div.row", make("bdi.name", title(one)), when, cost));
  node.append(keys(one.causes, count));
  if (turn.changed) node.append(make("p.soft", `Changed in ${turn.changed}`));
  return node;
}

function draw(data) {
  const focus = document.activeElement.id;
  document.title = `${data.model} · warmturn`;
  $("#model").textContent = data.model;
  $("#summary").textContent = data.summary;
  $("#tenant").textContent = data.tenant;
  fill("#totals", totals(data));
  fill("#legend", [
    keys(data.restored, count, make("b", "Restored")),
    keys(data.computed, count, make("b", "Computed")),
  ]);
  fill("#sessions", data.sessions.map(session), "No requests yet. Each turn appears as it ends.");
  fill("#tiers", data.tiers.map(tier), "Waiting for the engine to finish a step.");
  fill("#misses", data.misses.map(miss), "No misses so far.");
  if (focus) document.getElementById(focus)?.focus({ preventScroll: true });
}

function view(data, refusal = "") {
  $("main").hidden = !data;
  $("#login").hidden = !!data;
  $("#tenant").hidden = $("#forget").hidden = !data?.tenant;
  $("#refusal").textContent = refusal;
  if (!data) $("#key").focus();
}

function report(text, down = false) {
  $("#state").textContent = text;
  $("#state").classList.toggle("down", down);
}

async function refresh() {
  clearTimeout(timer);
  const key = sessionStorage.getItem("key"), mine = (latest = {});
  try {
    const headers = key ? { "x-api-key": key.replace(/[^!-~]/g, "?") } : {};
    const response = await fetch("page.json", { headers });
    const text = await response.text();
    if (mine !== latest) return; // the key has changed since
    if (response.status === 401) {
      sessionStorage.removeItem("key");
      report("");
      return view(null, key ? "That key is not valid." : "");
    }
    if (!response.ok) throw new Error(`status ${response.status}`);
    const data = JSON.parse(text);
    if (text !== shown) draw(data); // or else a selection or a tooltip would be lost for nothing
    shown = text;
    view(data);
    report("Live");
  } catch (error) {
    report(`Not updating: ${error.message}`, true);
  }
  if (mine === latest && !document.hidden) timer = setTimeout(refresh, 2000);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#key").value = "";
  refresh();
});
$("#forget").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  location.reload();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
