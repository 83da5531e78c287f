package lab

import (
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

// NPMRegistry returns a registry that has the packages in dir, as `npm pack` writes them. Of a package's
// versions, the latest is the last one by its file's name that is no pre-release.
func NPMRegistry(dir string) (http.Handler, error) {
	type version struct {
		manifest        object
		file, integrity string
	}
	packages := map[string][]version{}
	files, err := filepath.Glob(filepath.Join(dir, "*.tgz"))
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		v := version{file: filepath.Base(file)}
		manifest, err := run("tar", "-xzOf", file, "--occurrence", "package/package.json")
		if err == nil {
			err = json.Unmarshal([]byte(manifest), &v.manifest)
		}
		if err == nil {
			v.integrity, err = integrityOf(file)
		}
		if err != nil {
			return nil, err
		}
		name := fmt.Sprint(v.manifest["name"])
		packages[name] = append(packages[name], v)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, file, isTarball := strings.Cut(r.URL.Path[1:], "/-/")
		switch {
		case packages[name] == nil:
			http.NotFound(w, r)
			return
		case isTarball:
			http.ServeFile(w, r, filepath.Join(dir, filepath.Base(file)))
			return
		}
		versions, tags, scheme := object{}, object{}, "https"
		if r.TLS == nil {
			scheme = "http"
		}
		for _, v := range packages[name] {
			entry, number := maps.Clone(v.manifest), fmt.Sprint(v.manifest["version"])
			entry["dist"] = object{"tarball": fmt.Sprintf("%s://%s/%s/-/%s", scheme, r.Host, name, v.file), "integrity": v.integrity}
			if versions[number] = entry; !strings.Contains(number, "-") {
				tags["latest"] = number
			}
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(object{"name": name, "dist-tags": tags, "versions": versions}) // The client has gone.
	}), nil
}

func integrityOf(file string) (string, error) {
	f, err := os.Open(file)
	if err != nil {
		return "", err
	}
	defer f.Close()
	hash := sha512.New()
	_, err = io.Copy(hash, f)
	return "sha512-" + base64.StdEncoding.EncodeToString(hash.Sum(nil)), err
}
