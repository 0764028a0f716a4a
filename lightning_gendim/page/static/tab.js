// The page as a TensorBoard tab. It opens on the latest run, and follows a running fit.

const POLL_MILLISECONDS = 3000;

async function fetched(route) {
  const response = await fetch(new URL(route, import.meta.url));
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function followTensorBoardsTheme() {
  const body = parent.document.body;
  const follow = () => document.documentElement.classList.toggle("dark", body.classList.contains("dark-mode"));
  new MutationObserver(follow).observe(body, { attributeFilter: ["class"] });
  follow();
}

// The `most` latest runs. It fetches those whose files have changed.
async function latestState(known, most) {
  const listing = await fetched("runs");
  const entries = listing.runs.sort((a, b) => b.changed - a.changed).slice(0, most);
  const runs = await Promise.all(entries.map(async (entry) => {
    const kept = known.find(({ id, stamp }) => id === entry.id && stamp === entry.stamp);
    return kept ?? { ...(await fetched(`run?id=${encodeURIComponent(entry.id)}`)), ...entry, name: entry.id };
  }));
  return { runs, problems: listing.problems };
}

export async function render() {
  document.head.append(html("link", { rel: "stylesheet", href: new URL("page.css", import.meta.url) }));
  followTensorBoardsTheme();
  const page = new Page(document.body);
  let state = { runs: [], problems: [] }, drawn = null;
  for (;;) {
    // The run that the tab opens on does not wait for a sweep's others.
    const isFirst = drawn === null;
    // Drawing would take the slider from under the pointer.
    const isBusy = document.hidden || document.querySelector("main :active");
    if (!isBusy || isFirst) {
      try {
        state = await latestState(state.runs, isFirst ? 1 : Infinity);
      } catch (error) {
        state.problems = [`TensorBoard does not answer (${error.message}). This is what it sent last.`];
      }
      const key = JSON.stringify([state.runs.map(({ id, stamp }) => [id, stamp]), state.problems]);
      if (key !== drawn) {
        const damaged = state.runs.filter((run) => run.problem).map((run) => `${run.name}: ${run.problem}.`);
        page.show(state.runs.filter((run) => !run.problem), [...state.problems, ...damaged, ...new Set(state.runs.flatMap((run) => run.warning ?? []))]);
        drawn = key;
      }
    }
    await new Promise((resolve) => setTimeout(resolve, isFirst ? 0 : POLL_MILLISECONDS));
  }
}
