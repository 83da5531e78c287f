package mirrors

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

// managers lists, for each preset, how to get the URLs of its registries.
var managers = []struct {
	preset     string
	registries func(context.Context, account) ([]string, error)
}{
	{"apt", apt}, {"conda", conda}, {"crates", cargo}, {"go", goModules}, {"npm", npm}, {"pypi", pip},
}

func apt(ctx context.Context, a account) ([]string, error) {
	output, err := a.ask(ctx, []string{"apt-get"}, "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
	var urls []string
	for uri := range strings.FieldsSeq(output) {
		// Debian's cloud images name a file that lists the mirrors.
		if list, ok := strings.CutPrefix(uri, "mirror+file:"); ok {
			data, _ := os.ReadFile(list) // apt could not use it either
			urls = append(urls, strings.Fields(string(data))...)
		}
		urls = append(urls, uri)
	}
	return urls, err
}

func conda(ctx context.Context, a account) ([]string, error) {
	output, err := a.ask(ctx, []string{"conda", "mamba", "micromamba"}, "info", "--json")
	if err != nil {
		return nil, err
	}
	var info struct{ Channels []string }
	err = json.Unmarshal([]byte(output), &info)
	return info.Channels, err
}

// cargo has no stable command that prints its settings.
func cargo(_ context.Context, a account) ([]string, error) {
	var data []byte
	err := a.AccessFiles(func() (err error) {
		data, err = os.ReadFile(filepath.Join(cmp.Or(a.Getenv("CARGO_HOME"), filepath.Join(a.Getenv("HOME"), ".cargo")), "config.toml"))
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var config struct {
		Source map[string]struct {
			Registry    string
			ReplaceWith string `toml:"replace-with"`
		}
		Registries map[string]struct{ Index string }
	}
	err = cmp.Or(err, toml.Unmarshal(data, &config))
	mirror := config.Source["crates-io"].ReplaceWith
	return []string{strings.TrimPrefix(cmp.Or(config.Source[mirror].Registry, config.Registries[mirror].Index), "sparse+")}, err
}

func goModules(ctx context.Context, a account) ([]string, error) {
	output, err := a.ask(ctx, []string{"go"}, "env", "GOPROXY", "GOSUMDB")
	proxies, checksums, _ := strings.Cut(output, "\n")
	entries := strings.FieldsFunc(proxies, func(r rune) bool { return r == ',' || r == '|' })
	if words := strings.Fields(checksums); len(words) > 0 { // NAME[+KEY] [URL]
		database, _, _ := strings.Cut(words[len(words)-1], "+")
		entries = append(entries, database)
	}
	for i, entry := range entries {
		if !strings.Contains(entry, "://") && strings.Contains(entry, ".") {
			entries[i] = "https://" + entry
		}
	}
	return entries, err
}

func npm(ctx context.Context, a account) ([]string, error) {
	output, err := a.ask(ctx, []string{"npm"}, "config", "list", "--json")
	if err != nil {
		return nil, err
	}
	var (
		config map[string]any
		urls   []string
	)
	err = json.Unmarshal([]byte(output), &config)
	for key, value := range config {
		if url, ok := value.(string); ok && (key == "registry" || strings.HasSuffix(key, ":registry")) {
			urls = append(urls, url)
		}
	}
	return urls, err
}

// pip reports nothing unless its main index is replaced, which leaves the built-in preset.
func pip(ctx context.Context, a account) ([]string, error) {
	output, err := a.ask(ctx, []string{"pip", "pip3"}, "config", "list")
	var urls []string
	for line := range strings.Lines(output) {
		if key, value, _ := strings.Cut(line, "="); strings.HasSuffix(key, "index-url") {
			urls = append(urls, strings.Fields(strings.NewReplacer("'", " ", `\n`, " ").Replace(value))...)
		}
	}
	if !strings.Contains(output, ".index-url=") {
		return nil, err
	}
	// PyPI itself keeps its files on a second host.
	if strings.Contains(strings.Join(urls, " "), "://pypi.org/") {
		urls = append(urls, "https://files.pythonhosted.org/")
	}
	return urls, err
}
