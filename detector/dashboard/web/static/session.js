// Login, handover, logout and the change of password. The dialog is not modal, so that alarms stay visible.

import { getElement, setText } from "./dom.js";
import { MINUTE_S, capitalize, formatDuration } from "./formatters.js";
import { fetchJson, sendJson } from "./http_client.js";
import { state } from "./state.js";

const EXPIRY_WARNING_S = 10 * MINUTE_S;
const dialog = getElement("login");
const form = dialog.querySelector("form");
const passwordTemplate = dialog.querySelector("template");
let passwordForm = null;
let hasAccounts = true;

export const canAct = () => Boolean(state.user) && state.user.role !== "watcher";

export function openLogin() {
  if (dialog.open) return;
  form.reset();
  setText(getElement("login-error"), "");
  dialog.show();
}

// Asks the server whether a login takes a password or the access token. A failure leaves the last answer in force.
async function loadLoginMethod() {
  hasAccounts = (await fetchJson("session").catch(() => null))?.has_accounts ?? hasAccounts;
  renderSession();
}

export function renderSession() {
  const { user, isLoginRequired } = state;
  if (user) hasAccounts = user.is_verified;
  const isLoggedIn = canAct() && hasAccounts;
  setText(getElement("user"), canAct() ? user.name : "Log in");
  setText(getElement("login-title"), isLoggedIn ? "Hand over to" : "Who is at this screen?");
  setText(getElement("password-label"), hasAccounts ? "Password" : "Access token");
  getElement("password-field").hidden = !hasAccounts && Boolean(user);
  getElement("token-help").hidden = hasAccounts || Boolean(user);
  getElement("no-accounts").hidden = hasAccounts;
  getElement("log-out").hidden = !isLoggedIn;
  getElement("close-screen").hidden = !user;
  getElement("change-password").hidden = !isLoggedIn;
  if (!isLoggedIn) closePasswordForm();
  document.querySelector("main").hidden = isLoginRequired;
  getElement("fleet-link").hidden = user?.role !== "supervisor";

  let warning = "";
  if (user && !canAct()) warning = "Nobody is logged in. Alarms are shown; click here to log in and handle them.";
  if (user?.expires_in_s && user.expires_in_s < EXPIRY_WARNING_S) {
    warning = `This session ends in ${formatDuration(Math.round(user.expires_in_s))}. Click here to log in again.`;
  }
  setText(getElement("session-warning"), warning);
  getElement("session-warning").hidden = !warning;
  if (isLoginRequired && !dialog.dataset.isRequired) {
    openLogin();
    loadLoginMethod();
  }
  dialog.dataset.isRequired = isLoginRequired ? "yes" : "";
}

async function sendSessionRequest(body, method) {
  try {
    await sendJson("session", body, method);
    form.reset();
    dialog.close();
  } catch (error) {
    setText(getElement("login-error"), `${capitalize(error.message)}.`);
  }
}

function closePasswordForm() {
  passwordForm?.remove();
  passwordForm = null;
  form.hidden = false;
}

// Replaces the login form. It is created on demand, so that no typed password stays in the page.
function openPasswordForm() {
  passwordForm = passwordTemplate.content.firstElementChild.cloneNode(true);
  setText(passwordForm.querySelector("h3"), `New password for ${state.user.name}`);
  passwordForm.elements.name.value = state.user.name;
  passwordForm.querySelector("[type=button]").onclick = closePasswordForm;
  passwordForm.onsubmit = (event) => {
    event.preventDefault();
    changePassword(event.target);
  };
  form.hidden = true;
  dialog.append(passwordForm);
  passwordForm.elements.password.focus();
}

async function changePassword(submittedForm) {
  const { password, new_password, repetition } = Object.fromEntries(new FormData(submittedForm));
  const message = submittedForm.querySelector("[role=alert]");
  if (new_password !== repetition) {
    setText(message, "The two new passwords differ; type them again.");
    return;
  }
  try {
    await sendJson("password", { password, new_password });
  } catch (error) {
    setText(message, `${capitalize(error.message)}.`);
    return;
  }
  const [heading, closeButton] = submittedForm.querySelectorAll("h3, [type=button]");
  setText(heading, "The password is changed");
  setText(closeButton, "Close");
  closeButton.onclick = () => dialog.close();
  submittedForm.replaceChildren(heading, closeButton);
  closeButton.focus();
}

form.onsubmit = (event) => {
  event.preventDefault();
  sendSessionRequest(Object.fromEntries(new FormData(form)), "POST");
};
dialog.onclose = closePasswordForm;
dialog.onkeydown = (event) => {
  if (event.key === "Escape") dialog.close();
};
getElement("user").onclick = () => (dialog.open ? dialog.close() : openLogin());
getElement("session-warning").onclick = openLogin;
getElement("change-password").onclick = openPasswordForm;
getElement("log-out").onclick = () => sendSessionRequest({ keeps_watching: true }, "DELETE");
getElement("close-screen").onclick = async () => {
  await sendSessionRequest({ keeps_watching: false }, "DELETE");
  if (!dialog.open) location.replace(location.pathname); // the reload removes all rendered data from the page
};
