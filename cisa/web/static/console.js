// Live updates. The daemon renders every page; this script polls the page's URL and patches the DOM.
"use strict";

const POLL_INTERVAL_MS = 2000;
const POINTER_IDLE_MS = 1500;
const REQUEST_TIMEOUT_MS = 15000;
const REACTION_TIME_MS = 600; // a click this soon after a button moved was aimed at its predecessor
const ACTION_SELECTOR = "button[data-incidents], button[data-api]";
const FOCUS_STORAGE_KEY = "focusedControl";
const main = document.querySelector("main");
const connectionStatus = document.getElementById("connection-status");
const message = document.getElementById("message");
const undoButton = message.querySelector("button");
const changeTimes = new WeakMap(); // by action button
let lastPointerMoveTime = 0;
let latestRequestId = 0;
let isConnected = true;
let isSaving = false;

function getKey(node) {
  return node.dataset?.key || node.id || null;
}

// Pair each child of `updated` with the child of `current` that has its key, or else with the next without one.
function patchChildren(current, updated) {
  const keyedChildren = new Map([...current.childNodes].filter(getKey).map((child) => [getKey(child), child]));
  const unkeyedChildren = [...current.childNodes].filter((child) => !getKey(child));
  const children = [...updated.childNodes].map((child) => {
    const key = getKey(child);
    const match = key ? keyedChildren.get(key) : unkeyedChildren.shift();
    keyedChildren.delete(key);
    if (match?.nodeName !== child.nodeName) return child;
    patchNode(match, child);
    return match;
  });
  const retained = new Set(children);
  for (const child of [...current.childNodes]) {
    if (!retained.has(child)) child.remove();
  }
  for (const [index, child] of children.entries()) {
    if (current.childNodes[index] !== child) current.insertBefore(child, current.childNodes[index] ?? null);
  }
}

// Update `current` in place to match `updated`. Forms are skipped, to preserve unsubmitted input.
function patchNode(current, updated) {
  if (current.nodeName === "DETAILS") updated.open = current.open;
  if (current.isEqualNode(updated)) return;
  if (current.nodeName === "FORM" && current.getAttribute("action") === updated.getAttribute("action")) return;
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = updated.nodeValue;
    return;
  }
  for (const name of current.getAttributeNames()) {
    if (!updated.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of updated.attributes) current.setAttribute(name, value);
  patchChildren(current, updated);
}

// Describe what each action button does and where it is on the screen.
function describeButtons() {
  const describe = (button) => `${button.dataset.api ?? button.dataset.incidents} ${Math.round(button.getBoundingClientRect().top / 8)}`;
  return new Map([...main.querySelectorAll(ACTION_SELECTOR)].map((button) => [button, describe(button)]));
}

// Patch the page, and keep the keyboard focus on its element or, if that is gone, on the nearest row.
function patchPage(updatedMain) {
  const focused = main.contains(document.activeElement) ? document.activeElement : null;
  const rowIndex = [...main.querySelectorAll("tr[data-key]")].indexOf(focused?.closest("tr"));
  const previousButtons = describeButtons();
  patchNode(main, updatedMain);
  for (const [button, description] of describeButtons()) {
    if (previousButtons.get(button) !== description) changeTimes.set(button, performance.now());
  }
  if (!focused || focused === document.activeElement) return;
  const rowLinks = [...main.querySelectorAll("tr[data-key]")].map((row) => row.querySelector("a"));
  const successor = rowLinks[rowIndex] ?? rowLinks.at(rowIndex < 0 ? 0 : -1) ?? main.querySelector("a, input");
  (focused.isConnected ? focused : successor)?.focus({ preventScroll: true });
}

// Rows must not move while the pointer is moving over a table or while text is selected.
function isPaused() {
  return Date.now() - lastPointerMoveTime < POINTER_IDLE_MS || !getSelection().isCollapsed;
}

function showConnectionStatus() {
  const text = !isConnected ? "No answer" : isPaused() ? "Paused" : "Live";
  document.body.classList.toggle("stale", !isConnected);
  connectionStatus.classList.toggle("paused", text === "Paused");
  if (connectionStatus.textContent !== text) connectionStatus.textContent = text;
}

// Fetch the page and patch it. With `force`, patch it even while it is paused.
async function refreshPage({ force = false } = {}) {
  const requestId = ++latestRequestId;
  try {
    const response = await fetch(location.href, {
      headers: { Accept: "text/html" },
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    if (response.redirected) {
      location.assign(response.url);
      return;
    }
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (requestId === latestRequestId && (force || !isPaused())) patchPage(page.querySelector("main"));
    isConnected = true;
  } catch {
    isConnected = false; // the previous content stays, marked as stale, until a request succeeds
  }
  showConnectionStatus();
}

// Show `text` at the foot of the window, with a button that removes the acknowledgement of `undoIds`.
function showMessage(text, colorClass, undoIds = []) {
  message.className = `notice ${colorClass}`;
  message.querySelector("span").textContent = text;
  message.hidden = !text;
  undoButton.hidden = !undoIds.length;
  undoButton.onclick = () => saveAcknowledgements(undoIds, "DELETE");
}

async function saveAcknowledgements(incidentIds, method) {
  if (isSaving) return;
  isSaving = true;
  const savedIds = [];
  let errorText = "";
  try {
    for (const id of incidentIds) {
      const response = await fetch(`/api/incidents/${encodeURIComponent(id)}/acknowledge`, { method });
      if (!response.ok) throw new Error((await response.json()).error);
      savedIds.push(id);
    }
  } catch (error) {
    errorText = `That was not saved: ${error.message}`;
  }
  await refreshPage({ force: true });
  isSaving = false;
  const undoIds = method === "POST" ? savedIds : [];
  const summary = undoIds.length ? `Acknowledged ${undoIds.length} incident${undoIds.length > 1 ? "s" : ""}.` : "";
  showMessage(`${summary} ${errorText}`.trim(), errorText ? "high" : "neutral", undoIds);
}

// `clickCount` is 0 for the keyboard, whose focus follows the incident.
function handleActionClick(button, clickCount) {
  if (clickCount > 1) return;
  if (clickCount && performance.now() - changeTimes.get(button) < REACTION_TIME_MS) {
    showMessage("The list changed as you clicked, so nothing was done. Check it and click again.", "medium");
    return;
  }
  if (button.dataset.api) sendAction(button);
  else saveAcknowledgements(button.dataset.incidents.split(" "), button.dataset.method);
}

async function pollForUpdates() {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (!document.hidden) await refreshPage();
  }
}

// A browser restores what was last typed, which after Back is the filter of the page that was left.
function resetFilters() {
  for (const form of main.querySelectorAll("form")) {
    if (form.method === "get") form.reset();
  }
}

main.addEventListener("click", ({ target, detail }) => {
  if (target.matches(ACTION_SELECTOR)) handleActionClick(target, detail);
});
main.addEventListener("change", ({ target }) => {
  if (target.matches("select") && target.form?.method === "get") target.form.requestSubmit();
});
main.addEventListener("submit", ({ target }) => {
  if (target.method === "get") sessionStorage.setItem(FOCUS_STORAGE_KEY, document.activeElement.name ?? "");
});
main.addEventListener("pointermove", ({ target }) => {
  if (!target.closest("table")) return;
  lastPointerMoveTime = Date.now();
  showConnectionStatus();
});
document.addEventListener("selectionchange", showConnectionStatus);
addEventListener("pageshow", ({ persisted }) => {
  const [navigation] = performance.getEntriesByType("navigation");
  if (persisted || navigation?.type === "back_forward") setTimeout(resetFilters);
});

const focusedName = sessionStorage.getItem(FOCUS_STORAGE_KEY);
sessionStorage.removeItem(FOCUS_STORAGE_KEY);
if (focusedName) main.querySelector(`[name="${CSS.escape(focusedName)}"]`)?.focus();
pollForUpdates();
