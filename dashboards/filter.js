// Filter the whole run report by the words that are typed, and unfold what a link or a match leads to.
// report-parts.html says what `data-find`, `data-context` and `data-group` mean.
(() => {
  const input = document.querySelector("#toolbar input");
  const status = document.querySelector("#toolbar [role=status]");
  let items = null;
  // Whether each fold was open before the reader began to filter.
  let wasOpen = null;

  // Return each element that can be found, with all the text by which it is found.
  function indexItems() {
    return [...document.querySelectorAll("[data-find]")].map((node) => {
      const texts = [node.textContent, node.dataset.find];
      for (let outer = node.closest("[data-context]"); outer; outer = outer.parentElement.closest("[data-context]")) {
        texts.push(outer.dataset.context);
      }
      return { node, text: texts.join(" ").toLowerCase() };
    });
  }

  function applyFilter() {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    const isFiltering = words.length > 0;
    items ??= indexItems();
    wasOpen ??= new Map([...document.querySelectorAll("main details")].map((fold) => [fold, fold.open]));
    for (const [fold, isOpen] of wasOpen) fold.open = isOpen;

    const aroundMatches = new Set();
    let matches = 0;
    for (const { node, text } of items) {
      node.hidden = !words.every((word) => text.includes(word));
      if (node.hidden || !isFiltering) continue;
      matches += 1;
      for (let outer = node; outer && !aroundMatches.has(outer); outer = outer.parentElement) aroundMatches.add(outer);
      unfoldHiddenWords(node, words);
    }
    for (const group of document.querySelectorAll("[data-group]")) group.hidden = isFiltering && !aroundMatches.has(group);
    for (const node of aroundMatches) if (node.matches("details")) node.open = true;

    status.textContent = "";
    if (isFiltering) status.textContent = `${matches || "No"} ${matches === 1 ? "match" : "matches"}.`;
    else wasOpen = null;
  }

  // Open the folds inside a matching element that hold a word which it does not show outside them.
  function unfoldHiddenWords(node, words) {
    const folds = [...node.querySelectorAll("details")];
    if (!folds.length) return;
    const outside = folds.reduce((text, fold) => text.replace(fold.textContent, " "), `${node.textContent} ${node.dataset.find}`);
    const unseen = words.filter((word) => !outside.toLowerCase().includes(word));
    for (const fold of folds) {
      if (unseen.some((word) => fold.textContent.toLowerCase().includes(word))) fold.open = true;
    }
  }

  // Unfold the element that the address names, clearing a filter that hides it.
  function revealTarget() {
    const target = document.querySelector(":target");
    if (!target) return;
    if (target.closest("[hidden]")) {
      input.value = "";
      applyFilter();
    }
    for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
    if (target.matches("section")) target.querySelector(":scope > details:only-of-type")?.setAttribute("open", "");
    target.scrollIntoView();
  }

  input.addEventListener("input", applyFilter);
  addEventListener("hashchange", revealTarget);
  addEventListener("load", revealTarget);
})();
