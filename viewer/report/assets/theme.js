// The system's choice of light or dark, until the reader makes another.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const use = (isDark) => {
    root.dataset.theme = isDark ? "dark" : "light";
    document.dispatchEvent(new Event("theme"));
  };
  use(system.matches);
  system.addEventListener("change", () => use(system.matches));
  document.getElementById("theme").addEventListener("click", () => use(root.dataset.theme !== "dark"));
}
