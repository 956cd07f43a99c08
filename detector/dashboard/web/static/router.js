// The URL fragment holds the view and its filters, so that links, reloads and the back button keep them.

export const getCurrentView = () => location.hash.slice(1).split("?")[0] || "live";
export const getCurrentQuery = () => Object.fromEntries(new URLSearchParams(location.hash.replace(/^[^?]*/, "")));
export const getViewUrl = (view, query) => `#${view}?${new URLSearchParams(query)}`;
export const getIncidentUrl = (incidentId) => getViewUrl("incident", { number: incidentId });
export const getCarriageUrl = ({ train, carriage }, query = {}) =>
  getViewUrl("carriage", { train, carriage, ...query });

// Writes `query` to the URL and to the view's navigation link, without a new history entry.
export function saveQuery(query) {
  history.replaceState(null, "", getViewUrl(getCurrentView(), query));
  const link = document.querySelector(`nav a[data-view="${CSS.escape(getCurrentView())}"]`);
  if (link) link.href = location.hash;
}

// Returns the non-empty fields of `form`.
export const readFormQuery = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

export function fillForm(form, query) {
  form.reset();
  for (const [name, value] of Object.entries(query)) {
    const field = form.elements.namedItem(name);
    if (field instanceof HTMLSelectElement) field.value = String(value).toLowerCase();
    else if (field) field.value = value;
  }
}
