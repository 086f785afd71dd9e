// Fetches the page each second, and changes only what differs, so that scrolling, focus and selection stay.

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function keyOf(node) {
  return node.nodeName + "#" + (node.id ?? "");
}

// Returns whether some text was left as it is, because it is selected.
function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data === fresh.data) return false;
    if (isSelected(shown)) return true;
    shown.data = fresh.data;
    return false;
  }
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const {name, value} of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  const wanted = new Set([...fresh.children].map(keyOf));
  for (const child of [...shown.children]) if (!wanted.has(keyOf(child))) child.remove();
  let next = shown.firstChild, isHeld = false;
  for (const child of [...fresh.childNodes]) {
    let same = next;
    while (same && keyOf(same) !== keyOf(child)) same = child.nodeType === Node.TEXT_NODE ? null : same.nextSibling;
    if (!same) {
      shown.insertBefore(child, next);
      continue;
    }
    while (next !== same) next = removed(next);
    isHeld = update(same, child) || isHeld;
    next = same.nextSibling;
  }
  while (next) next = removed(next);
  return isHeld;
}

function removed(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function inLocalTime(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime), isToday = date.toDateString() === new Date().toDateString();
    time.textContent = isToday ? date.toLocaleTimeString() : date.toLocaleString();
  }
  return root;
}

async function refresh() {
  if (!document.hidden) {
    try {
      // While text is selected, a newer run does not take the place of the one that is shown.
      const run = document.querySelector("[data-run]"), shown = document.querySelector("main");
      const address = run && !location.search && isSelected(shown) ? "?held=" + run.dataset.run : location.href;
      const reply = await fetch(address, {signal: AbortSignal.timeout(10000)});
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
      document.getElementById("held").hidden = !update(shown, inLocalTime(fresh));
      document.getElementById("lost").hidden = true;
    } catch {
      document.getElementById("lost").hidden = false;
    }
  }
  setTimeout(refresh, 1000);
}

inLocalTime(document);
setTimeout(refresh, 1000);
