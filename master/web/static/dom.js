// Builds elements. Text only ever becomes a text node, so nothing from the cluster is parsed as markup.

const SVG = "http://www.w3.org/2000/svg";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child !== false && child != null && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

// Makes `parent` look as if it had these children, but keeps its nodes, and with them the focus and the selection.
// Nodes are matched by `data-key`, or else in order.
export function patch(parent, ...children) {
  const present = [...parent.childNodes];
  const keyed = new Map(present.filter(keyOf).map((node) => [keyOf(node), node]));
  const unkeyed = present.filter((node) => !keyOf(node));
  const wanted = nodes(children).map((node) => {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : unkeyed.shift();
    keyed.delete(keyOf(node));
    return old?.nodeName === node.nodeName ? update(old, node) : node;
  });
  const kept = new Set(wanted);
  for (const node of present) if (!kept.has(node)) node.remove();
  let next = null;
  for (const node of wanted.reverse()) {
    const isPlaced = node.parentNode === parent && node.nextSibling === next;
    // Moving a node would blur it, so the others move around the one with the focus.
    if (!isPlaced && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    next = node;
  }
}

const keyOf = (node) => node.dataset?.key;

function update(old, node) {
  if (old === node) return old;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.textContent !== node.textContent) old.textContent = node.textContent;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick;
  patch(old, ...node.childNodes);
  return old;
}
