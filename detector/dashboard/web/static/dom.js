// DOM helpers. Elements are built from nodes and never from HTML, so message content cannot inject markup.

const CLICK_GUARD_MS = 800;
const DEBOUNCE_MS = 250;
const clickGuardTimers = new WeakMap();
const hoverSupport = matchMedia("(hover: hover)");

export const getElement = (id) => document.getElementById(id);

// Sets `attributes` and appends `children`. Falsy children other than 0 are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export const createElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvgElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function createButton(label, onClick, attributes = {}) {
  const button = createElement("button", { type: "button", ...attributes }, label);
  button.onclick = onClick;
  return button;
}

export const createLink = (href, text, attributes = {}) => createElement("a", { href, ...attributes }, text);
export const createMutedText = (text, tag = "span") => createElement(tag, { class: "muted" }, text);
export const createErrorText = (text) => createElement("p", { class: "error", role: "alert" }, text);
export const createRow = (...cells) => createElement("tr", {}, ...cells);
export const createCell = (...children) => createElement("td", {}, ...children);
export const createNumberCell = (...children) => createElement("td", { class: "number" }, ...children);
export const createWrappingCell = (...children) => createElement("td", { class: "note" }, ...children);

// Creates one entry of a description list.
export function createDefinition(term, value, caption = "") {
  const description = createElement("dd", { title: `${value} ${caption}` }, value, createElement("small", {}, caption));
  return createElement("div", {}, createElement("dt", {}, term), description);
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Returns a function that calls `callback` once its own calls have paused for DEBOUNCE_MS.
export function debounce(callback) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, DEBOUNCE_MS);
  };
}

// Ignores clicks inside `element` for CLICK_GUARD_MS, since they were aimed at its previous content.
export function suppressClicks(element, onEnd = () => {}) {
  const endSuppression = () => {
    element.classList.remove("click-guard");
    onEnd();
  };
  element.classList.add("click-guard");
  clearTimeout(clickGuardTimers.get(element));
  clickGuardTimers.set(element, setTimeout(endSuppression, CLICK_GUARD_MS));
}

// Makes `children` the children of `parent` with few DOM mutations, so that focus and unsent input survive.
export function reconcileChildren(parent, children) {
  const retained = new Set(children);
  const focused = document.activeElement;
  for (const child of [...parent.children]) if (!retained.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

// Returns the children of `parent` that must not move: all up to the last one that is hovered or has keyboard focus.
export function getPinnedChildren(parent) {
  const focusSelector = ":focus-visible:not(.card)"; // a focused card accepts no input itself
  const active = [...parent.querySelectorAll(hoverSupport.matches ? `:hover, ${focusSelector}` : focusSelector)];
  const children = [...parent.children];
  return children.slice(0, children.findLastIndex((child) => active.some((element) => child.contains(element))) + 1);
}

// Replaces the children of `parent` with `newChildren`, but reuses each existing child that equals a new one.
export function patchChildren(parent, newChildren) {
  const reusable = new Set(parent.children);
  const children = newChildren.filter(Boolean).map((newChild) => {
    const equalChild = [...reusable].find((child) => child.isEqualNode(newChild));
    reusable.delete(equalChild);
    return equalChild ?? newChild;
  });
  reconcileChildren(parent, children);
}

// Does as `patchChildren` for elements with a `data-key`, and updates pinned children without moving them.
export function patchKeyedChildren(parent, newChildren) {
  const newChildByKey = new Map(newChildren.map((child) => [child.dataset.key, child]));
  const pinned = getPinnedChildren(parent).map((child) => newChildByKey.get(child.dataset.key) ?? child);
  patchChildren(parent, [...new Set([...pinned, ...newChildren])]);
}
