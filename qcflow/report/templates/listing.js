// The molecule table. Only one page of rows is in the DOM, and user input is inserted only as text nodes.
"use strict";

const PAGE_SIZE = 50;
const getElement = (id) => document.getElementById(id);
const { columns, structures, drawings, spectra } = JSON.parse(getElement("data").textContent);
const [ids, smiles] = columns.map((column) => column.cells);
const isEmpty = (cell) => cell === null || cell === "";
// The SMILES column (index 1) is rendered inside the ID cell.
const visibleColumns = columns.filter(
  (column, index) => index !== 1 && !(index && column.cells.every(isEmpty)),
);
const textColumns = columns.filter((column) => !column.numeric);
const searchTexts = ids.map((_, row) => textColumns.map(({ cells }) => cells[row]).join("\n").toLowerCase());
const collator = new Intl.Collator("en", { numeric: true });

let sortedRows = ids.map((_, row) => row);
let matchingRows = sortedRows;
let pageStart = 0;

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

async function loadDrawing(image, structure) {
  const compressedBytes = Uint8Array.from(atob(drawings[structure]), (character) => character.charCodeAt(0));
  const stream = new Blob([compressedBytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  image.src = `data:image/svg+xml,${encodeURIComponent(await new Response(stream).text())}`;
}

function createStructureImage(row) {
  if (!structures[row]) return "";
  const image = createElement("img", "");
  image.title = structures[row];
  loadDrawing(image, structures[row]);
  return image;
}

const energies = (spectra ?? []).flatMap(([rowEnergies]) => rowEnergies);
const minEnergy = energies.reduce((a, b) => Math.min(a, b), Infinity);
const maxEnergy = energies.reduce((a, b) => Math.max(a, b), -Infinity);

function createStickSpectrum(row) {
  const [rowEnergies, strengths] = spectra[row];
  if (!rowEnergies.length) return "";
  const [svg, path, title] = ["svg", "path", "title"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  const maxStrength = Math.max(...strengths, 0.01);
  const formatStickPath = (energy, index) => {
    const x = 3 + (114 * (energy - minEnergy)) / (maxEnergy - minEnergy || 1);
    return `M${x} 44v${-2 - (41 * strengths[index]) / maxStrength}`;
  };
  path.setAttribute("d", rowEnergies.map(formatStickPath).join(""));
  title.textContent = rowEnergies.map((energy, index) => `${energy} eV, f = ${strengths[index]}`).join("\n");
  svg.classList.add("sticks");
  svg.append(title, path);
  return svg;
}

function formatNumber(value, column) {
  if (value === null) return "";
  column.isInteger ??=
    !column.name.endsWith("_ev") && column.cells.every((cell) => Number.isInteger(cell ?? 0));
  column.isSmall ??= column.cells.every((cell) => Math.abs(cell) < 0.01);
  const text = column.isInteger ? String(value) : column.isSmall ? value.toPrecision(3) : value.toFixed(3);
  return text.replace("-", "−");
}

function createCell(column, row) {
  const value = column.cells[row];
  if (column.numeric) return createElement("td", "number", formatNumber(value, column));
  if (column.name === "id") {
    const lines = [createElement("div", "id", value), createElement("div", "smiles", smiles[row])];
    return createElement("td", "name", ...lines);
  }
  if (column.name === "flags") {
    return createElement("td", "", ...value.split(";").map((flag) => createElement("span", "flag", flag)));
  }
  return createElement("td", value.length > 30 ? "long-text" : "", value);
}

function createRow(row) {
  const structureCell = createElement("td", "", createStructureImage(row));
  const spectrumCells = spectra ? [createElement("td", "", createStickSpectrum(row))] : [];
  const dataCells = visibleColumns.map((column) => createCell(column, row));
  return createElement("tr", "", structureCell, ...spectrumCells, ...dataCells);
}

const formatCount = (count) => count.toLocaleString("en");

function showPage(start) {
  pageStart = start;
  const rows = matchingRows.slice(pageStart, pageStart + PAGE_SIZE);
  getElement("listing").tBodies[0].replaceChildren(...rows.map(createRow));
  const range = `${formatCount(pageStart + 1)}–${formatCount(pageStart + rows.length)}`;
  const total = formatCount(matchingRows.length);
  getElement("count").textContent = rows.length ? `${range} of ${total}` : "No row matches";
  getElement("previous").disabled = pageStart === 0;
  getElement("next").disabled = pageStart + PAGE_SIZE >= matchingRows.length;
  getElement("listing").parentElement.scrollTop = 0;
}

// A term that names a column is a comparison, such as gap_ev<3 or status=done; any other is a substring.
function createPredicate(term) {
  const [, name, operator, operand] = term.match(/^(.+?)(<=|>=|<|>|=)(.+)$/s) ?? [];
  const { cells, numeric } = columns.find((column) => column.name === name) ?? {};
  if (numeric) {
    const limit = Number(operand.replace("−", "-"));
    const compareWithLimit = (value) =>
      value < limit ? "<" : value > limit ? ">" : value === limit ? "=" : "none";
    return (row) => cells[row] !== null && operator.includes(compareWithLimit(cells[row]));
  }
  if (cells && operator === "=") {
    return (row) => (name === "flags" ? cells[row].split(";").includes(operand) : cells[row] === operand);
  }
  const text = term.toLowerCase();
  return (row) => searchTexts[row].includes(text);
}

// Double quotes enclose a term with spaces; a literal quote is escaped by doubling it.
const quoteTerm = (text) => (/[\s"]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
const unquoteTerm = (term) => term.replace(/"((?:[^"]|"")*)"/g, (_, inner) => inner.replaceAll('""', '"'));

function applySearch() {
  const terms = getElement("search").value.match(/(?:"[^"]*"|\S)+/g) ?? [];
  const predicates = terms.map(unquoteTerm).map(createPredicate);
  matchingRows = sortedRows.filter((row) => predicates.every((predicate) => predicate(row)));
  showPage(0);
}

function filterByValue(name, text) {
  getElement("search").value = `${quoteTerm(name)}=${quoteTerm(text)}`;
  applySearch();
  getElement("molecules").scrollIntoView();
}

function sortByColumn({ cells, numeric }, heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const otherHeading of heading.parentElement.cells) otherHeading.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  const compareCells = numeric ? (a, b) => a - b : collator.compare;
  // Empty cells come last in either direction.
  sortedRows.sort(
    (a, b) => isEmpty(cells[a]) - isEmpty(cells[b]) || direction * compareCells(cells[a], cells[b]),
  );
  applySearch();
}

function createHeading(column) {
  const button = createElement("button", "", column.heading);
  const heading = createElement("th", column.numeric ? "number" : "", button);
  button.title = column.name;
  button.onclick = () => sortByColumn(column, heading);
  return heading;
}

function showTooltip({ target, clientX, clientY }) {
  const tooltip = getElement("tooltip");
  const row = target.dataset.row;
  tooltip.hidden = row === undefined;
  if (tooltip.hidden) return;
  tooltip.replaceChildren(createElement("div", "", ids[row]), createStructureImage(row));
  tooltip.style.left = `${Math.min(clientX + 14, innerWidth - 260)}px`;
  tooltip.style.top = `${clientY + (clientY > innerHeight - 200 ? -190 : 14)}px`;
}

getElement("listing").tHead.rows[0].append(
  createElement("th", "", "structure"),
  ...(spectra ? [createElement("th", "", `states, ${minEnergy.toFixed(1)}–${maxEnergy.toFixed(1)} eV`)] : []),
  ...visibleColumns.map(createHeading),
);
getElement("search").oninput = applySearch;
getElement("previous").onclick = () => showPage(pageStart - PAGE_SIZE);
getElement("next").onclick = () => showPage(pageStart + PAGE_SIZE);
document.addEventListener("mouseover", showTooltip);
document.addEventListener("click", ({ target }) => {
  const { row, column, text } = target.closest("[data-row], [data-column]")?.dataset ?? {};
  if (row) filterByValue("id", ids[row]);
  if (column) filterByValue(column, text);
});
for (const image of document.querySelectorAll("img[data-smiles]")) loadDrawing(image, image.dataset.smiles);
applySearch();
