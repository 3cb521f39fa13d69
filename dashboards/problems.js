// Add a filter to each list of problems in the run report, and make a link to a case open the group around it.
(() => {
  for (const section of document.querySelectorAll(".problems:has(.filter)")) {
    const cases = [...section.querySelectorAll(".case")].map((node) => {
      const group = node.closest(".problem");
      const texts = [group.querySelector("h3").textContent, node.id, node.querySelector(".message").textContent];
      return { node, text: texts.join(" ").toLowerCase() };
    });
    section.querySelector("input").addEventListener("input", ({ target }) => {
      const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
      for (const { node, text } of cases) node.hidden = !words.every((word) => text.includes(word));
      for (const group of section.querySelectorAll(".problem")) {
        group.hidden = !group.querySelector(".case:not([hidden])");
        const others = group.querySelector(".others");
        if (others) others.open = group.querySelector(".case").hidden;
      }
      const shown = cases.filter(({ node }) => !node.hidden).length;
      section.querySelector("[role=status]").textContent = words.length ? `${shown} of ${cases.length} cases match.` : "";
    });
  }

  function revealLinkedCase() {
    const target = document.querySelector(".case:target");
    target?.closest("details")?.setAttribute("open", "");
    target?.scrollIntoView();
  }
  addEventListener("hashchange", revealLinkedCase);
  addEventListener("load", revealLinkedCase);
})();
