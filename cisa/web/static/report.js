// Client-side routing, filtering and export for a report. As in the console, the URL holds the search.
"use strict";

const filterForm = document.querySelector("#incidents form");
const tableBody = document.querySelector("#incidents tbody");
const rowsById = new Map([...(tableBody?.rows ?? [])].map((row) => [row.dataset.key, row]));
const encoders = {
  csv: (incidents) => searchData.csvHeader + incidents.map((incident) => incident.csv).join(""),
  json: (incidents) => `[${incidents.map((incident) => incident.json).join(",\n")}]\n`,
};
let matchingIds = [];

function showMatches(query) {
  const errorMessage = document.getElementById("search-error");
  errorMessage.hidden = true;
  try {
    matchingIds = findIncidents(query);
  } catch (error) {
    matchingIds = [];
    errorMessage.textContent = error.message;
    errorMessage.hidden = false;
  }
  const matchingRows = matchingIds.map((id) => rowsById.get(id));
  const isUnchanged = matchingRows.length === tableBody?.rows.length
    && matchingRows.every((row, index) => row === tableBody.rows[index]);
  if (!isUnchanged) tableBody?.replaceChildren(...matchingRows);
  document.getElementById("no-match").hidden = matchingIds.length > 0 || !tableBody;
  document.getElementById("incident-count").textContent = matchingIds.length.toLocaleString("en");
}

// Typing refines the current history entry. Any other change adds one, so that Back undoes it.
function applyFilters({ isTyping }) {
  const query = new URLSearchParams([...new FormData(filterForm)].filter(([, value]) => value));
  const fragment = `#incidents?${query}`;
  const isRefinement = fragment === location.hash || (isTyping && history.state?.isTyping);
  history[isRefinement ? "replaceState" : "pushState"]({ isTyping }, "", fragment);
  showMatches(query);
}

function setFilters(query) {
  filterForm.reset();
  for (const [name, value] of query) {
    const control = filterForm.elements.namedItem(name);
    if (control) control.value = value;
  }
  showMatches(query);
}

// Show the view that contains the element named by the URL fragment, which has the form `#id?query`.
function showCurrentView() {
  const [id, query] = location.hash.slice(1).split("?");
  const target = document.getElementById(decodeURIComponent(id)) ?? document.getElementById("overview");
  const currentView = target.closest(".view") ?? document.getElementById("overview");
  for (const view of document.querySelectorAll(".view")) view.hidden = view !== currentView;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${currentView.id}` ? "page" : null;
  }
  if (currentView.id === "incidents") setFilters(new URLSearchParams(query));
  const { scrollY = 0, linkIndex } = history.state ?? {};
  currentView.tabIndex = -1;
  (currentView.querySelectorAll("a")[linkIndex] ?? currentView).focus({ preventScroll: true });
  if (target === currentView || scrollY) scrollTo(0, scrollY);
  else target.scrollIntoView();
}

// Record the scroll position and the followed link in the history entry that is being left.
function saveViewState(link) {
  const linkIndex = [...(link?.closest(".view")?.querySelectorAll("a") ?? [])].indexOf(link);
  history.replaceState({ scrollY, linkIndex }, "");
}

function prepareExport(link) {
  const incidents = matchingIds.map((id) => searchData.incidents[id]);
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([encoders[link.dataset.format](incidents)]));
}

document.addEventListener("click", ({ target }) => {
  const link = target.closest("a");
  if (link?.dataset.format) prepareExport(link);
  else if (link) saveViewState(link);
});
filterForm.elements.q.addEventListener("input", () => applyFilters({ isTyping: true }));
filterForm.addEventListener("change", ({ target }) => {
  if (target.name !== "q") applyFilters({ isTyping: false });
});
filterForm.addEventListener("submit", (event) => {
  event.preventDefault();
  applyFilters({ isTyping: false });
});
history.scrollRestoration = "manual";
addEventListener("hashchange", showCurrentView);
showCurrentView();
