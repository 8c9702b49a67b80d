// Forms call the API, and a page marked data-live fetches itself again.
"use strict";

let shown = null;

function localTimes() {
  for (const time of document.querySelectorAll("time")) {
    time.title = time.dateTime;
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  }
}

// Never take away what somebody is typing, reading or copying.
function isInUse(main) {
  const fields = [...main.querySelectorAll("input:not([type=hidden])")];
  return fields.some((field) => field.value !== field.defaultValue || field === document.activeElement)
    || main.querySelector("details[open], [role=alert], .attention:hover") || !getSelection().isCollapsed;
}

async function refresh(force) {
  const response = await fetch(location.href).catch(() => null);
  const isUp = Boolean(response) && response.status < 500; // an error page would never refresh
  document.getElementById("offline").hidden = isUp;
  if (!isUp) return;
  if (response.redirected) return location.assign(response.url);
  const html = await response.text();
  const main = document.querySelector("main");
  if (!force && (html === shown || isInUse(main))) return;
  const fresh = new DOMParser().parseFromString((shown = html), "text/html").querySelector("main");
  // By its markup and not its position, so that the focus never lands on another request's button.
  const identity = (it) => `${it.form?.dataset.api}${it.href}${it.value}${it.dataset.path}`;
  const focused = main.contains(document.activeElement) && identity(document.activeElement);
  main.replaceWith(fresh);
  localTimes();
  [...fresh.querySelectorAll("a, button")].find((it) => identity(it) === focused)?.focus({ preventScroll: true });
}

async function stayLive() {
  const began = performance.now();
  if (document.querySelector("main[data-live]") && !document.hidden) await refresh(false).catch(() => {});
  setTimeout(stayLive, Math.max(1000, 5 * (performance.now() - began)));
}

function bodyOf(form, button) {
  const body = {};
  for (const [name, value] of new FormData(form, button)) {
    if (value !== "") body[name] = form.querySelector(`[name=${name}][data-json]`) ? JSON.parse(value) : value;
  }
  return JSON.stringify(body);
}

function destination(form) {
  const next = new URL(new URLSearchParams(location.search).get("next") ?? form.dataset.then, location.href);
  return form.id === "sign-in" && next.origin === location.origin ? next.href : form.dataset.then;
}

async function send(form, button) {
  const response = await fetch(form.dataset.api + (button?.dataset.path ?? ""), {
    method: form.dataset.method ?? "POST",
    headers: { "Content-Type": "application/json" },
    body: bodyOf(form, button),
  });
  if (!response.ok) throw new Error((await response.json()).error);
  if (form.dataset.then) location.assign(destination(form));
  else await refresh(true);
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (!form.dataset.api) return;
  event.preventDefault();
  const question = button?.dataset.confirm ?? form.dataset.confirm;
  if (form.ariaBusy || (question && !confirm(question))) return;
  form.querySelector("[role=alert]")?.remove();
  form.ariaBusy = "true";
  await send(form, button).catch((error) => {
    form.append(Object.assign(document.createElement("p"), { role: "alert", textContent: error.message }));
  });
  form.ariaBusy = null;
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key === "Enter" && event.target.name === "note") {
    event.preventDefault(); // or it would press the first button, which approves
  } else if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});

function useLink() {
  const signIn = document.getElementById("sign-in");
  if (signIn && location.hash.startsWith("#wl_")) {
    signIn.elements.token.value = location.hash.slice(1);
    history.replaceState(null, "", location.pathname);
    signIn.requestSubmit();
  }
}

addEventListener("hashchange", useLink);
useLink();
localTimes();
setTimeout(stayLive, 1000);
