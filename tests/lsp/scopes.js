// Colour the lines on standard input with VS Code's engine, and print each character's scope.
const fs = require("fs");
const oniguruma = require("vscode-oniguruma");
const textmate = require("vscode-textmate");

async function main(grammarPath) {
  await oniguruma.loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")));
  const registry = new textmate.Registry({
    onigLib: Promise.resolve(oniguruma),
    loadGrammar: async () => JSON.parse(fs.readFileSync(grammarPath, "utf8")),
  });
  const grammar = await registry.loadGrammar("source.mlnood");
  let state = textmate.INITIAL;
  const scopes = fs.readFileSync(0, "utf8").split("\n").flatMap((line) => {
    const { tokens, ruleStack } = grammar.tokenizeLine(line, state);
    state = ruleStack;
    const ofCharacters = tokens.flatMap((token) =>
      [...line.slice(token.startIndex, token.endIndex)].map(() => token.scopes[1] ?? ""),
    );
    return [...ofCharacters, ""]; // and the line's end
  });
  console.log(JSON.stringify(scopes));
}

main(process.argv[2]);
