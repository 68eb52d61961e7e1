// The navigation bar and the detail panel float over the page. The style sheet keeps other things clear of them.
for (const bar of document.querySelectorAll("nav, #detail")) {
  const measure = () => document.documentElement.style.setProperty(`--${bar.id || "nav"}-height`, `${bar.offsetHeight}px`);
  new ResizeObserver(measure).observe(bar);
}
