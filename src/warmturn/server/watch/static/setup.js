// The first request and the clients' settings, ready to copy. They follow docs/clients.md, and a
// test compares the two.

const KEY_VARIABLE = "WARMTURN_KEY"; // the settings read the key from it, so the page shows none
const COPIED_MILLISECONDS = 2000;

let setupIsWanted = false; // whether it stays once there are requests

// Returns the server's URL as this browser reached it, with a proxy's path and without a password.
function serverUrl() {
  return location.origin + location.pathname.replace(/\/[^/]*$/, "");
}

// Returns `text` as one word for a POSIX shell.
function shellWord(text) {
  return /^[\w:/.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

// A JSON string is also a valid string in Python and in TOML.
const quoted = (text) => JSON.stringify(text);

// Returns the route and the input for a model with a chat template, or for one without.
function firstRequest({ chats }) {
  if (!chats) return { route: "completions", field: "prompt", value: '"Once upon a time"' };
  const value = '[{"role": "user", "content": "Hello"}]';
  return { route: "chat/completions", field: "messages", value };
}

function curlCommand(url, server) {
  const { route, field, value } = firstRequest(server);
  const body = `{"model": ${quoted(server.model)}, "max_tokens": 100,
       "${field}": ${value}}`;
  const lines = [`curl ${shellWord(`${url}/v1/${route}`)}`, "-H 'Content-Type: application/json'"];
  if (server.keyed) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  lines.push(`-d ${shellWord(body)}`);
  return lines.join(" \\\n  ");
}

function pythonProgram(url, server) {
  const { route, field, value } = firstRequest(server);
  const key = server.keyed ? `os.environ["${KEY_VARIABLE}"]` : '"none"';
  return `${server.keyed ? "import os\n" : ""}import openai

client = openai.OpenAI(base_url=${quoted(`${url}/v1`)}, api_key=${key})
reply = client.${route.replace("/", ".")}.create(
    model=${quoted(server.model)},
    ${field}=${value},
    max_tokens=100,
)
print(reply.choices[0].${server.chats ? "message" : "text"})`;
}

function claudeCommands(url, { keyed }) {
  return `export ANTHROPIC_BASE_URL=${shellWord(url)}
export ANTHROPIC_AUTH_TOKEN=${keyed ? `"$${KEY_VARIABLE}"` : "none"}
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
export DISABLE_AUTOUPDATER=1 DISABLE_ERROR_REPORTING=1 DISABLE_TELEMETRY=1
claude`;
}

function codexConfig(url, { context }) {
  return `model = "warmturn"
model_provider = "warmturn"
model_context_window = ${context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.warmturn]
name = "warmturn"
base_url = ${quoted(`${url}/v1`)}
env_key = "${KEY_VARIABLE}"`;
}

function openCodeConfig(url, { context, keyed }) {
  const key = keyed ? `{env:${KEY_VARIABLE}}` : "none";
  const output = Math.min(8192, Math.floor(context / 4)); // so that a short context holds a prompt
  return `{
  "model": "warmturn/served",
  "autoupdate": false,
  "share": "disabled",
  "provider": {
    "warmturn": {
      "npm": "@ai-sdk/openai-compatible",
      "options": {"baseURL": ${quoted(`${url}/v1`)}, "apiKey": "${key}"},
      "models": {"served": {"limit": {"context": ${context}, "output": ${output}}}}
    }
  }
}`;
}

// Returns a title, an instruction and a text to copy, for each client that can use this model.
function snippets(url, server) {
  const requests = [
    ["curl", "Run it twice, and the second turn hits the cache.", curlCommand(url, server)],
    ["OpenAI SDK", "Run it in Python, after `pip install openai`.", pythonProgram(url, server)],
  ];
  if (!server.chats) return requests;
  const codex = server.keyed ? "codex" : `${KEY_VARIABLE}=none codex`;
  const codexSteps = `Put this in \`~/.codex/config.toml\`, and run \`${codex}\`.`;
  return [
    ...requests,
    ["Claude Code", "Run this in your project's folder.", claudeCommands(url, server)],
    ["Codex", codexSteps, codexConfig(url, server)],
    ["OpenCode", "Put this in your project's `opencode.json`.", openCodeConfig(url, server)],
  ];
}

function snippetPanel([title, instruction, text]) {
  const button = withAttributes(element("button", "Copy"), { "aria-label": `Copy for ${title}` });
  const panel = element(
    "div.snippet",
    element("div.row", element("h3", title), button),
    element("p.soft", ...withCode(instruction)),
    element("pre", text),
  );
  return withAttributes(panel, { role: "group", "aria-label": title });
}

function drawSetup(data) {
  // The first request must not take the settings from someone who is copying them.
  if (isInUse($("#setup"))) setupIsWanted = true;
  $("#setup").hidden = data.requests > 0 && !setupIsWanted;
  patch($("#url"), `${serverUrl()}/v1`);
  patch($("#setup-model"), data.model);
  patch($("#context"), plural(data.context, "token"));
  $("#key-note").hidden = !data.keyed;
  $("#raw-note").hidden = data.chats;
  patch($("#snippets"), ...snippets(serverUrl(), data).map(snippetPanel));
}

function showSetup() {
  setupIsWanted = true;
  $("#setup").hidden = false;
  $("#setup").scrollIntoView();
  $("#setup").focus({ preventScroll: true });
}

// Copies an element's text, and returns whether that worked. If not, the text is left selected.
async function copyText(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // Over plain HTTP, only a page on localhost has navigator.clipboard.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}

let copiedTimer;

async function copySnippet(panel) {
  setupIsWanted = true;
  const isCopied = await copyText(panel.querySelector("pre"));
  $("#copied").textContent = isCopied ? "Copied" : "Selected: now copy it";
  clearTimeout(copiedTimer);
  copiedTimer = setTimeout(() => $("#copied").replaceChildren(), COPIED_MILLISECONDS);
}

$("#connect").addEventListener("click", showSetup);
$("#snippets").addEventListener("click", ({ target }) => {
  if (target.matches("button")) copySnippet(target.closest(".snippet"));
});
