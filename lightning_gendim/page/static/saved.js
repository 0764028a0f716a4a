// The page as a file, with its runs inside it. It opens on the best one.

const darkTheme = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark", darkTheme.matches);
darkTheme.addEventListener("change", followTheme);
followTheme();

const savedRuns = JSON.parse(document.querySelector("script#runs").textContent);
document.querySelector("script#runs").remove();
new Page(document.body).show(ranked(savedRuns), []);
