// The server draws every page whole. This asks for the page again and again, and changes only what
// differs, so that scrolling, focus, selected text and open details stay as they are.
const PAUSE_MS = Number(document.body.dataset.pauseMs);
const main = document.querySelector("main");
const dialog = document.querySelector("dialog");
const message = document.querySelector("#message");
const chosen = new Set();
let version = null;
let latestRequest = 0;
let timer = null;
let messageTimer = null;

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    updateText(old, fresh.data);
  } else {
    updateAttributes(old, fresh);
    updateChildren(old, fresh);
  }
}

function updateText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function updateAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

// A child with an id is matched by it, and any other by its place.
function updateChildren(old, fresh) {
  const byId = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = old.firstChild;
  const removeUpTo = (end) => {
    while (next !== end) {
      const gone = next;
      next = next.nextSibling;
      byId.delete(gone.id);
      gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    if (byId.has(child.id)) removeUpTo(byId.get(child.id));
    if (next && (next.id || "") === (child.id || "")) {
      const match = next;
      next = next.nextSibling;
      update(match, child);
    } else {
      old.insertBefore(child, next);
    }
  }
  removeUpTo(null);
}

function showChosen() {
  for (const box of main.querySelectorAll(".tick input")) box.checked = chosen.has(box.value);
  const button = main.querySelector("#compare");
  if (!button) return;
  button.disabled = chosen.size < 2;
  button.textContent = chosen.size ? `Compare ${chosen.size}` : "Compare";
}

function showConnection(text) {
  const badge = document.querySelector("#connection");
  if (badge.textContent === text) return;
  badge.textContent = text;
  badge.className = text === "live" ? "running" : "failed";
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  try {
    const response = await fetch(location.href, { headers: version ? { "If-None-Match": version } : {} });
    const text = await response.text();
    if (request !== latestRequest) return;
    if (response.headers.get("Content-Type")?.startsWith("text/html")) {
      version = response.headers.get("ETag");
      updateChildren(main, new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      showChosen();
      showConnection("live");
    } else if (response.status === 304) {
      showConnection("live");
    } else {
      showConnection(response.status === 403 ? "expired: open the new address" : "not updating");
    }
  } catch {
    showConnection("disconnected");
  }
  if (request === latestRequest && !document.hidden) timer = setTimeout(refresh, PAUSE_MS);
}

function goTo(address) {
  history.replaceState(null, "", address);
  refresh();
}

function say(text, seconds) {
  clearTimeout(messageTimer);
  message.textContent = text;
  message.hidden = false;
  if (seconds) messageTimer = setTimeout(() => (message.hidden = true), 1000 * seconds);
}

function askToStop({ stop, question, effect }) {
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = effect;
  dialog.querySelector("#confirm").onclick = async () => {
    dialog.close();
    say("Stopping…");
    try {
      const response = await fetch(stop, { method: "POST" });
      say(await response.text(), response.ok ? 10 : 0);
    } catch {
      say("The dashboard did not answer. Is it still running?");
    }
  };
  dialog.showModal();
}

main.addEventListener("click", (event) => {
  const target = event.target.closest("a[data-here], [data-stop], #compare");
  if (!target) return;
  event.preventDefault();
  if (target.dataset.stop) askToStop(target.dataset);
  else if (target.id === "compare") location.href = [target.dataset.address, ...chosen].join("&");
  else goTo(target.href);
});

main.addEventListener("input", ({ target }) => {
  if (target.id === "find") {
    const address = new URL(location.href);
    address.searchParams.set("find", target.value);
    address.searchParams.delete("page");
    goTo(address);
  } else {
    if (target.checked) chosen.add(target.value);
    else chosen.delete(target.value);
    showChosen();
  }
});

dialog.querySelector("#cancel").addEventListener("click", () => dialog.close());
message.addEventListener("click", () => (message.hidden = true));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
timer = setTimeout(refresh, PAUSE_MS);
