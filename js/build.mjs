// Builds the bundle that ships in the Python package. --watch rebuilds on change; --verify fails if it is out of date.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import esbuild from "esbuild";

const here = fileURLToPath(new URL(".", import.meta.url));
const outdir = join(here, "../src/regraft/widget/static");
const banner = "/* Generated from js/ by `npm run build`. Do not edit. Licences are in LICENSES.txt. */";

function licences(metafile) {
  const folders = Object.keys(metafile.inputs).map((path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0]);
  // dagre's own bundle has graphlib inside it.
  const bundled = new Set([...folders.filter(Boolean), "node_modules/@dagrejs/graphlib"]);
  const texts = [...bundled].sort().map((folder) => {
    const { name, version, license } = JSON.parse(readFileSync(join(here, folder, "package.json"), "utf8"));
    const file = readdirSync(join(here, folder)).find((each) => /^licen[cs]e/i.test(each));
    const text = file
      ? readFileSync(join(here, folder, file), "utf8")
          .replaceAll("\r\n", "\n")
          .trim()
      : "";
    return `${name} ${version} (${license})\n\n${text}\n`;
  });
  return ["widget.js and widget.css include the following packages.\n", ...texts].join(`\n${"-".repeat(80)}\n`);
}

function deliver(result) {
  const files = result.outputFiles.map((file) => [file.path, file.text]);
  for (const [path, text] of [...files, [join(outdir, "LICENSES.txt"), licences(result.metafile)]]) {
    if (!process.argv.includes("--verify")) {
      writeFileSync(path, text);
    } else if (readFileSync(path, "utf8") !== text) {
      console.error(`${basename(path)} does not match its source. Run \`npm run build\` in js/ and commit the result.`);
      process.exitCode = 1;
    }
  }
}

const context = await esbuild.context({
  absWorkingDir: here,
  entryPoints: { widget: "src/index.tsx" },
  outdir,
  bundle: true,
  preserveSymlinks: true, // So that a linked node_modules gives the same files.
  minify: true,
  format: "esm",
  // The oldest browsers that the manual names. The styles get the prefixes that these need.
  target: ["es2022", "chrome120", "firefox121", "safari17.2", "ios17.2"],
  legalComments: "none",
  banner: { js: banner, css: banner },
  define: { "process.env.NODE_ENV": '"production"' },
  metafile: true,
  write: false,
  plugins: [
    {
      // A library's styles would otherwise reach other widgets that use it.
      name: "scope",
      setup: (build) =>
        build.onLoad({ filter: /node_modules.*\.css$/ }, ({ path }) => ({
          contents: `.regraft{${readFileSync(path, "utf8")}}`,
          loader: "css",
        })),
    },
    { name: "deliver", setup: (build) => build.onEnd((result) => void (result.errors.length || deliver(result))) },
  ],
});
if (process.argv.includes("--watch")) {
  await context.watch();
} else {
  await context.rebuild().finally(() => context.dispose());
}
