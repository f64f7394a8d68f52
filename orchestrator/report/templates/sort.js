// A click on a heading sorts its table: numbers before text, and empty cells last either way.
for (const table of document.querySelectorAll("table.sortable")) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator(undefined, { numeric: true });
  const keyOf = (cell) => ("v" in cell.dataset ? Number(cell.dataset.v) : cell.textContent);
  const group = (key) => (typeof key === "number" ? 0 : key ? 1 : 2);
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));

  headings.forEach((heading, column) => {
    heading.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const keyed = rows.map((row) => [keyOf(row.cells[column]), row]);
      keyed.sort(([a], [b]) => group(a) - group(b) || sign * compare(a, b));
      body.replaceChildren(...keyed.map(([, row]) => row));
    });
  });
}
