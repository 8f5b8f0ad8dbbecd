// Sorts #ranking by the clicked column. A numeric cell has its exact value in data-value.
const table = document.getElementById("ranking");
const headers = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator(undefined, { numeric: true });
for (const header of headers) {
  header.addEventListener("click", () => {
    const isNumeric = header.classList.contains("number");
    const order = header.getAttribute("aria-sort");
    const isDescending = order ? order === "ascending" : isNumeric;
    const compare = isNumeric ? (a, b) => a - b : collator.compare;
    const keyedRows = [...table.tBodies[0].rows].map((row) => {
      const cell = row.cells[header.cellIndex];
      return { row, key: isNumeric ? Number(cell.dataset.value) : cell.textContent.trim() };
    });
    keyedRows.sort((a, b) => (isDescending ? -1 : 1) * compare(a.key, b.key));
    table.tBodies[0].replaceChildren();
    for (const { row } of keyedRows) table.tBodies[0].append(row);
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  });
}
