package lab

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"sync"
)

var registryPath = regexp.MustCompile(`^/v2/(.+)/(manifests|blobs)/([^/]+)$`)

// registry answers every pull with an image of the lab's making.
type registry struct {
	world   *World
	standIn func(repository, tag string) Image
	dir     string

	mu sync.Mutex
	// manifests has a digest for each Image.Name.
	manifests map[string]string
}

// Registry returns an image registry, for a site to serve.
func (w *World) Registry(standIn func(repository, tag string) Image) (http.Handler, error) {
	dir, err := os.MkdirTemp("", "registry")
	return &registry{world: w, standIn: standIn, dir: dir, manifests: map[string]string{}}, err
}

// ServeRegistry has containerd's CRI pull from a registry on loopback, whatever registry an image's
// name has. Stand-ins that have the same Name are the same image.
func (w *World) ServeRegistry(standIn func(repository, tag string) Image) (*http.Server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	r, err := w.Registry(standIn)
	if err != nil {
		return nil, err
	}
	server := &http.Server{Handler: r}
	go server.Serve(listener) //nolint:errcheck // It ends by being closed.
	return server, replaceFile("/etc/containerd/certs.d/_default/hosts.toml", fmt.Sprintf("server = 'http://%s'\n", listener.Addr()))
}

const manifestType = "application/vnd.oci.image.manifest.v1+json"

func (r *registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	match := registryPath.FindStringSubmatch(request.URL.Path)
	if match == nil {
		return
	}
	digest := match[3]
	if match[2] == "manifests" {
		if _, err := os.Stat(filepath.Join(r.dir, digest)); err != nil {
			if digest, err = r.build(r.standIn(match[1], digest)); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
				return
			}
		}
		w.Header().Set("Content-Type", manifestType)
	}
	w.Header().Set("Docker-Content-Digest", digest)
	http.ServeFile(w, request, filepath.Join(r.dir, digest))
}

func (r *registry) build(image Image) (string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if digest := r.manifests[image.Name]; digest != "" {
		return digest, nil
	}
	dir, err := os.MkdirTemp(r.dir, "")
	if err != nil {
		return "", err
	}
	if err := r.world.writeParts(image, dir); err != nil {
		return "", err
	}
	var parts []object
	for _, part := range [][2]string{{"config.json", "config.v1+json"}, {"layer.tar", "layer.v1.tar"}} {
		digest, size, err := digestOf(filepath.Join(dir, part[0]))
		if err == nil {
			err = os.Rename(filepath.Join(dir, part[0]), filepath.Join(r.dir, digest))
		}
		if err != nil {
			return "", err
		}
		parts = append(parts, object{"mediaType": "application/vnd.oci.image." + part[1], "digest": digest, "size": size})
	}
	manifest, err := json.Marshal(object{"schemaVersion": 2, "mediaType": manifestType, "config": parts[0], "layers": parts[1:]})
	if err != nil {
		return "", err
	}
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(manifest))
	r.manifests[image.Name] = digest
	return digest, os.WriteFile(filepath.Join(r.dir, digest), manifest, 0o644)
}
