// Forms and buttons with `data-api`: each sends one request to that path, then refreshes the page.
"use strict";

// Build the JSON body of a form. A field with `data-list` is a list of words, and an empty field is left out.
// Checkboxes of one name form a list of the checked values.
function readForm(form) {
  const body = {};
  for (const { name, value, dataset, type, checked } of form.elements) {
    if (!name || !value.trim()) continue;
    if (type === "checkbox") body[name] = [...(body[name] ?? []), ...(checked ? [value] : [])];
    else if ("list" in dataset) body[name] = value.split(/[\s,]+/).filter(Boolean);
    else body[name] = "number" in dataset ? Number(value) : value;
  }
  return JSON.stringify(body);
}

// Send the request that `element` describes, and return whether it succeeded.
async function sendAction(element, body = element.dataset.body) {
  if (isSaving) return false;
  isSaving = true;
  let errorText = "";
  try {
    const response = await fetch(element.dataset.api, {
      method: element.dataset.method ?? "POST",
      headers: { "Content-Type": "application/json" },
      body,
    });
    if (!response.ok) throw new Error((await response.json()).error);
  } catch (error) {
    errorText = `That was not saved: ${error.message}`;
  }
  await refreshPage({ force: true });
  isSaving = false;
  showMessage(errorText || element.dataset.message, errorText ? "high" : "neutral");
  return !errorText;
}

main.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.api) return;
  event.preventDefault();
  if (await sendAction(form, readForm(form))) form.reset();
});
