"use strict";
// Sorts and filters each gallery. Users' text reaches the page only through textContent.

// A page of the list has about ten cards with pictures, or fifty lines.
const PAGE_HEIGHT = 50, CARD_HEIGHT = 5;

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function format(number) {
  return number?.toLocaleString("en", { maximumFractionDigits: 4 }) ?? "-";
}

async function copy(text, button) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page that is served without HTTPS has no navigator.clipboard.
    const field = document.body.appendChild(make("textarea", text));
    field.select();
    isCopied = document.execCommand("copy");
    field.remove();
  }
  button.dataset.state = isCopied ? "copied" : "not copied";
  setTimeout(() => delete button.dataset.state, 1500);
}

function setUpGallery(section) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const form = section.querySelector("form"), list = section.querySelector(".cards");
  const more = section.querySelector(".more"), menus = [...form.querySelectorAll("[data-menu]")];
  const rows = data.rows.map(([name, figures, tags, note]) => ({ name, figures, tags, note: data.notes[note] }));
  for (const card of list.children) rows[card.dataset.row].card = card;
  let matching = [], pages = 1;

  function makeElement(row) {
    const element = row.card ?? make("article"), header = make("header"), button = make("button", "Copy name");
    button.addEventListener("click", () => copy(row.name, button));
    const figures = data.labels.map((label, index) => `${label} ${format(row.figures[index])}`);
    header.append(make("b", row.name), make("span", figures.join(" · "), "quiet"), button);
    if (row.note) header.append(make("span", row.note, "note"));
    element.querySelector("header")?.remove();
    element.prepend(header);
    return element;
  }

  function select() {
    const text = form.elements.search.value.trim().toLowerCase(), order = Number(form.elements.order.value);
    const wanted = menus.filter((menu) => menu.value).map((menu) =>
      data.tags.findIndex(([name, choice]) => name === menu.dataset.menu && choice === menu.value));
    matching = rows.filter((row) => row.name.toLowerCase().includes(text)
      && wanted.every((tag) => row.tags.includes(tag)) && (row.card || !form.elements.pictured.checked));
    if (order) {
      // A figure that is undefined comes last in either direction.
      const key = ({ figures: { [Math.abs(order) - 1]: figure } }) =>
        figure === null ? Number.MAX_VALUE : Math.sign(order) * figure;
      matching.sort((first, second) => key(first) - key(second));
    }
    pages = 1;
    show();
  }

  function show() {
    let height = 0;
    const shown = matching.filter((row) => (height += row.card ? CARD_HEIGHT : 1) <= pages * PAGE_HEIGHT);
    list.replaceChildren(...shown.map((row) => (row.element ??= makeElement(row))));
    for (const figure of list.querySelectorAll("figure")) {
      const tags = JSON.parse(figure.dataset.tags);
      figure.hidden = menus.some((menu) => menu.value && (tags[menu.dataset.menu] ?? menu.value) !== menu.value);
    }
    const total = format(matching.length);
    section.querySelector("[role=status]").textContent = `Showing ${format(shown.length)} of ${total}.`;
    form.elements.copy.textContent = `Copy ${total} ${matching.length === 1 ? "name" : "names"}`;
    more.hidden = shown.length === matching.length;
    showLayer();
  }

  function showLayer() {
    for (const layer of list.querySelectorAll("[data-layer]")) {
      layer.hidden = layer.dataset.layer !== form.elements.layer.value;
    }
  }

  form.addEventListener("input", (event) => {
    if (event.target.name === "layer") return showLayer();
    select();
    if (section.getBoundingClientRect().top < 0) section.scrollIntoView();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.elements.copy.addEventListener("click", () =>
    copy(matching.map((row) => row.name).join("\n"), form.elements.copy));
  more.addEventListener("click", () => {
    pages += 1;
    show();
  });
  list.addEventListener("click", (event) => event.target.closest(".stack")?.parentElement.classList.toggle("enlarged"));
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") list.querySelector(".enlarged")?.classList.remove("enlarged");
    const isShortcut = event.target.type !== "search" && !(event.ctrlKey || event.metaKey || event.altKey);
    if (isShortcut) form.querySelectorAll("[name=layer]")[event.key - 1]?.click();
  });
  form.hidden = false;
  select();
}

document.querySelectorAll(".browser").forEach(setUpGallery);
