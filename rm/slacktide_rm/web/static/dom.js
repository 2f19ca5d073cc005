// Builds elements, and brings the page up to date in place. Nothing here parses markup.

const SVG_TAGS = new Set(["svg", "path", "rect", "line", "title"]);
// Control characters but tab and newline, and those that reorder text.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : "\ufffd";
  });
}

// h("a.plain", {href}, "text"). The attributes may be left out. A `key` names a row.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) element.setAttribute(name === "key" ? "data-key" : name, printable(value));
  }
  element.append(...nodesOf(children));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";

function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter(isShown)
    .map((child) => (child instanceof Node ? child : new Text(printable(child))));
}

// Elements that stay are kept, and with them focus, scroll, selection and what was typed.
export function update(parent, ...children) {
  const focused = document.activeElement;
  reconcile(parent, nodesOf(children));
  if (focused?.isConnected && document.activeElement !== focused) {
    focused.focus({ preventScroll: true });
  }
}

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function reconcile(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    spare.set(kindOf(node), [...(spare.get(kindOf(node)) ?? []), node]);
  }
  const kept = wanted.map((fresh) => {
    const old = spare.get(kindOf(fresh))?.shift();
    if (old) refresh(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function refresh(old, fresh) {
  if (old instanceof Text) {
    const selection = getSelection();
    const selected = () => !selection.isCollapsed && selection.containsNode(old, true);
    if (old.data !== fresh.data && !selected()) old.data = fresh.data;
    return;
  }
  // Other code fills it.
  if (old.hasAttribute("data-own")) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old instanceof HTMLInputElement && old !== document.activeElement) old.value = fresh.value;
  const chosen = fresh.value;
  reconcile(old, [...fresh.childNodes]);
  if (old instanceof HTMLSelectElement && old.value !== chosen && old !== document.activeElement) old.value = chosen;
}
