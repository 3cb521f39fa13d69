// The run report's problems: a filter for each list, and links that open the entry around a case.
(() => {
  for (const section of document.querySelectorAll(".problems:has(.filter)")) {
    const cases = [...section.querySelectorAll(".case")].map((node) => {
      const entry = node.closest(".problem");
      const texts = [entry.querySelector("h3").textContent, node.id, node.querySelector(".message").textContent];
      return { node, text: texts.join(" ").toLowerCase() };
    });
    section.querySelector("input").addEventListener("input", ({ target }) => {
      const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
      for (const { node, text } of cases) node.hidden = !words.every((word) => text.includes(word));
      for (const entry of section.querySelectorAll(".problem")) {
        entry.hidden = !entry.querySelector(".case:not([hidden])");
        const others = entry.querySelector(".others");
        if (others) others.open = entry.querySelector(".case").hidden;
      }
      const shown = cases.filter(({ node }) => !node.hidden).length;
      section.querySelector("[role=status]").textContent = words.length ? `${shown} of ${cases.length} cases match.` : "";
    });
  }

  function reveal() {
    const target = document.querySelector(".case:target");
    target?.closest("details")?.setAttribute("open", "");
    target?.scrollIntoView();
  }
  addEventListener("hashchange", reveal);
  addEventListener("load", reveal);
})();
