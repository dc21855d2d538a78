"use strict";
// The dashboard's script. It polls page.json, and redraws the page when the data has changed.
// Text reaches the document only as text nodes. The CSP makes any use of innerHTML throw.

const REFRESH_MILLISECONDS = 2000;
const STATE_CLASS_LABELS = { full: "full KV", window: "window KV", recurrent: "recurrent" };
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TURN_COLUMNS = [
  "Turn", "Time", "Prompt", "Matched", "Restored", "Computed", "First token", "Reply",
];

const expandedSessions = new Set(); // the ids of the sessions whose tables are shown
let refreshTimer;
let refreshesStarted = 0;
let drawnText; // the text of page.json that the page now shows

// Formatting. `amounts` is an object with a number for each tier, cause or state class.

const sum = (amounts) => Object.values(amounts).reduce((total, amount) => total + amount, 0);
const formatCount = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
const formatPercent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const label = (name) => STATE_CLASS_LABELS[name] ?? name.replace("_", " ");
const sessionTitle = (session) => session.name || `Session ${session.id}`;

function formatClock(unixSeconds) {
  return new Date(unixSeconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
}

function formatAmounts(amounts) {
  const texts = Object.entries(amounts).map(
    ([name, amount]) => `${formatCount(amount)} ${label(name)}`,
  );
  return texts.join(", ") || "0";
}

function formatSeconds(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

function formatBytes(size) {
  const power = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(size || 1) / 10));
  const rounded = Number((size / 1024 ** power).toFixed(1)); // Number() drops a trailing ".0"
  return `${rounded} ${BYTE_UNITS[power]}`;
}

// Building blocks.

const $ = (selector) => document.querySelector(selector);

// Returns a new element. `selector` is its tag and any classes, as in "div.card".
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

// Returns a patch of the colour that page.css gives to a tier, cause or state class.
function swatch(name, style = {}) {
  const node = element("i");
  Object.assign(node.style, { background: `var(--${name}, var(--soft))` }, style);
  return node;
}

// Returns a legend with an entry for each amount that is not zero, after any `heading` nodes.
function legend(amounts, format, ...heading) {
  const entries = Object.entries(amounts)
    .filter(([, amount]) => amount)
    .map(([name, amount]) => element("span", swatch(name), `${label(name)} ${format(amount)}`));
  return element("div.keys", ...heading, ...entries);
}

// Returns a horizontal bar, in which each amount takes its fraction of `whole`.
function stackedBar(amounts, whole) {
  const segments = Object.entries(amounts).map(([name, amount]) => {
    const leastPixels = amount ? 2 : 0; // so that a small amount is still visible
    return swatch(name, { width: `max(${leastPixels}px, ${(100 * amount) / whole}%)` });
  });
  return element("div.bar", ...segments);
}

// Replaces an element's children with `nodes`, or with `textIfEmpty` if there are none.
function fill(selector, nodes, textIfEmpty) {
  const children = nodes.length ? nodes : [element("p.empty", textIfEmpty)];
  $(selector).replaceChildren(...children);
}

// The parts of the page.

function tile(name, value, note) {
  return element("div.card", element("small", name), element("b", value), element("small", note));
}

function totalTiles(data) {
  const restored = sum(data.restored);
  const computed = sum(data.computed);
  const prompted = restored + computed;
  const unavoidable = (data.computed.new ?? 0) + (data.computed.last_token ?? 0);
  const missed = computed - unavoidable;
  const waits = data.sessions
    .flatMap((session) => session.turns.map((turn) => turn.first_token))
    .filter((wait) => wait != null)
    .sort((a, b) => a - b);
  const quantile = (fraction) => formatSeconds(waits[Math.ceil(fraction * waits.length) - 1]);
  return [
    tile("Hit rate", formatPercent(restored, prompted), `over ${plural(data.requests, "request")}`),
    tile("Tokens restored", formatCount(restored), `of ${formatCount(prompted)} in prompts`),
    tile("Tokens computed", formatCount(computed), `${formatCount(missed)} of them in misses`),
    tile("First token, median", quantile(0.5), `${quantile(0.9)} at the 90th percentile`),
  ];
}

// Returns one bar of a session's chart, which is as tall as the turn's prompt is long.
function turnBar(turn, longestPrompt) {
  const amounts = [...Object.entries(turn.restored), ...Object.entries(turn.computed)];
  const segments = amounts.map(([name, tokens]) => swatch(name, { flexGrow: tokens }));
  const node = element("div.turn", ...segments);
  node.style.height = `${(100 * turn.prompt) / longestPrompt}%`;
  const tooltip = [
    `Turn ${turn.number}: ${plural(turn.prompt, "token")}`,
    `Restored: ${formatAmounts(turn.restored)}`,
    `Computed: ${formatAmounts(turn.computed)}`,
  ];
  if (turn.changed) tooltip.push(`Changed in ${turn.changed}`);
  node.title = tooltip.join("\n");
  return node;
}

function tableRow(cellTag, texts) {
  return element("tr", ...texts.map((text) => element(cellTag, text)));
}

function turnRow(turn) {
  let computed = formatAmounts(turn.computed);
  if (turn.changed) computed += `; in ${turn.changed}`;
  return tableRow("td", [
    turn.number,
    formatClock(turn.started),
    formatCount(turn.prompt),
    formatCount(turn.matched),
    formatAmounts(turn.restored),
    computed,
    formatSeconds(turn.first_token),
    `${formatCount(turn.reply)} (${label(turn.outcome)})`,
  ]);
}

function turnTable(turns) {
  const table = element("table", tableRow("th", TURN_COLUMNS), ...turns.map(turnRow));
  return element("div.scroll", table);
}

// Returns a session's name, figures and chart. A click on them shows or hides its table.
function sessionPanel(session) {
  const { turns } = session;
  const prompts = turns.map((turn) => turn.prompt);
  const restored = sum(turns.map((turn) => sum(turn.restored)));
  const hitRate = formatPercent(restored, sum(prompts));
  const about = element(
    "div",
    element("bdi.name", sessionTitle(session)),
    element("small", `${session.subagent ? "Sub-agent, " : ""}${plural(session.count, "turn")}`),
    element("small", `${formatCount(prompts.at(-1))} tokens, ${hitRate} hit`),
  );
  const longestPrompt = Math.max(...prompts);
  const chart = element("div.turns", ...turns.map((turn) => turnBar(turn, longestPrompt)));
  const summary = element("summary", about, chart);
  summary.id = `session-${session.id}`;

  // An empty div keeps the table's place until the session is expanded.
  const panel = element("details.session", summary, element("div"));
  const showTable = () => panel.replaceChild(turnTable(turns), panel.lastChild);
  panel.open = expandedSessions.has(session.id);
  if (panel.open) showTable();
  summary.addEventListener("click", () => {
    if (expandedSessions.has(session.id)) {
      expandedSessions.delete(session.id);
    } else {
      expandedSessions.add(session.id);
      showTable();
    }
  });
  return panel;
}

function tierPanel({ name, held, capacity }) {
  const used = element("small", `${formatBytes(sum(held))} of ${formatBytes(capacity)}`);
  const heading = element("div.row", element("span.name", name), used);
  return element("div.tier", heading, stackedBar(held, capacity), legend(held, formatBytes));
}

function missPanel(miss) {
  const heading = element(
    "div.row",
    element("bdi.name", sessionTitle(miss)), // a miss has its session's name and id
    element("small", `turn\u00a0${miss.turn.number}`),
    element("b", formatCount(miss.lost)),
  );
  const panel = element("div.miss", heading, legend(miss.causes, formatCount));
  if (miss.turn.changed) panel.append(element("p.soft", `Changed in ${miss.turn.changed}`));
  return panel;
}

// Redraws the whole page from page.json, and keeps the keyboard's focus where it was.
function draw(data) {
  const focusedId = document.activeElement.id;
  document.title = `${data.model} · warmturn`;
  $("#model").textContent = data.model;
  $("#summary").textContent = data.summary;
  $("#tenant").textContent = data.tenant;
  fill("#totals", totalTiles(data));
  fill("#legend", [
    legend(data.restored, formatCount, element("b", "Restored")),
    legend(data.computed, formatCount, element("b", "Computed")),
  ]);
  const sessions = data.sessions.map(sessionPanel);
  fill("#sessions", sessions, "No requests yet. Each turn appears as it ends.");
  fill("#tiers", data.tiers.map(tierPanel), "Waiting for the engine to finish a step.");
  fill("#misses", data.misses.map(missPanel), "No misses so far.");
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
}

// Signing in and polling.

function showDashboard(tenant) {
  $("main").hidden = false;
  $("#login").hidden = true;
  // A server without keys has no tenant to name, and the page has no key to forget.
  $("#tenant").hidden = !tenant;
  $("#forget").hidden = !tenant;
  $("#refusal").textContent = "";
}

function showLogin(errorText) {
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#tenant").hidden = true;
  $("#forget").hidden = true;
  $("#refusal").textContent = errorText;
  $("#key").focus();
}

function showConnectionState(text, isDown = false) {
  $("#state").textContent = text;
  $("#state").classList.toggle("down", isDown);
}

// Fetches page.json and shows it. While the tab is visible, it then schedules itself again.
async function refresh() {
  clearTimeout(refreshTimer);
  const key = sessionStorage.getItem("key");
  refreshesStarted += 1;
  const refreshNumber = refreshesStarted;
  const isLatest = () => refreshNumber === refreshesStarted;
  try {
    // fetch() throws on some characters in a header. Replaced, they just make the key invalid.
    const headers = key ? { "x-api-key": key.replace(/[^!-~]/g, "?") } : {};
    const response = await fetch("page.json", { headers });
    const text = await response.text();
    if (!isLatest()) return; // a newer refresh has begun, perhaps with another key
    if (response.status === 401) {
      sessionStorage.removeItem("key");
      showConnectionState("");
      showLogin(key ? "That key is not valid." : "");
      return;
    }
    if (!response.ok) throw new Error(`status ${response.status}`);
    const data = JSON.parse(text);
    // Redrawing loses any text selection or open tooltip, so do it only if the data has changed.
    if (text !== drawnText) draw(data);
    drawnText = text;
    showDashboard(data.tenant);
    showConnectionState("Live");
  } catch (error) {
    showConnectionState(`Not updating: ${error.message}`, true);
  }
  if (isLatest() && !document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MILLISECONDS);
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
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refresh();
});
refresh();
