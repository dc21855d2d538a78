// Builds elements, and updates the document without disturbing the person who is reading it.
// Text reaches the document only as text nodes. The CSP makes any use of innerHTML throw.

const $ = (selector) => document.querySelector(selector);

// Returns a new element. `selector` is its tag and any classes, as in "div.card".
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...children);
  return node;
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Returns a patch of the colour that page.css gives to a tier, cause or state class.
function swatch(name, style = {}) {
  const node = element("i");
  Object.assign(node.style, { background: `var(--${name}, var(--soft))` }, style);
  return node;
}

// Makes `parent`'s children equal to `wanted`, which are new nodes or strings.
//
// A node that is replaced loses its focus, selection and tooltip. So each old node is kept and
// corrected if it has a counterpart: the one with its `data-key`, or else the one in its place.
function patch(parent, ...wanted) {
  const fresh = childrenByKey(element("div", ...wanted));
  const old = childrenByKey(parent);
  for (const [key, node] of old) {
    if (!fresh.has(key)) node.remove();
  }
  let next = parent.firstChild;
  for (const [key, model] of fresh) {
    const node = old.get(key) ?? model;
    if (node !== model) correct(node, model);
    if (node === next) {
      next = next.nextSibling;
    } else {
      parent.insertBefore(node, next);
    }
  }
}

function childrenByKey(parent) {
  const entries = [...parent.childNodes].map((node, index) => [
    `${node.nodeName} ${node.dataset?.key ?? `at ${index}`}`,
    node,
  ]);
  return new Map(entries);
}

function correct(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (name === "style") {
      node.style.cssText = value; // the CSP forbids setting the attribute
    } else {
      node.setAttribute(name, value);
    }
  }
  patch(node, ...model.childNodes);
}

function isOnScreen(node) {
  const box = node.getBoundingClientRect();
  return box.height > 0 && box.bottom > 0 && box.top < innerHeight;
}

// On a touch screen, whatever was last tapped still matches :hover.
const isPointedAt = (node) => matchMedia("(hover: hover)").matches && node.matches(":hover");

// Returns whether `node` holds the keyboard's focus or some selected text.
function isInUse(node) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode(node, true);
  return hasSelection || node.contains(document.activeElement);
}

// Calls `update`, and then scrolls so that the row that is being read has not moved. Browsers'
// own scroll anchoring knows nothing of the pointer, and is off at the top of the page.
function keepingPlace(update) {
  const rows = [...document.querySelectorAll(".miss, summary, tbody tr")].filter(isOnScreen);
  const firstShown = scrollY > 0 ? rows.find((row) => row.closest("#sessions")) : undefined;
  const anchor = rows.find(isPointedAt) ?? rows.find(isInUse) ?? firstShown;
  const top = anchor?.getBoundingClientRect().top;
  update();
  if (!anchor?.isConnected) return;
  const shift = anchor.getBoundingClientRect().top - top;
  if (shift) scrollBy(0, shift);
}
