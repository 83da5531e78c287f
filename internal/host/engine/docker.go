package engine

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
)

// DefaultDockerSocket is where Docker listens unless it is told otherwise.
const DefaultDockerSocket = "/var/run/docker.sock"

// DockerNames returns the name of each of Docker's containers, by id. Docker does not tell
// containerd of names.
func DockerNames(ctx context.Context) (map[string]string, error) {
	socket, err := dockerSocket()
	if err != nil {
		return nil, err
	}
	var list []struct {
		ID    string
		Names []string
	}
	if err := askDocker(ctx, socket, "/containers/json?all=1", &list); err != nil {
		return nil, fmt.Errorf("list Docker's containers: %w", err)
	}
	names := map[string]string{}
	for _, c := range list {
		names[c.ID] = ""
		for _, name := range c.Names {
			// The others are the aliases of links, as in "/web/db".
			name = strings.TrimPrefix(name, "/")
			if !strings.Contains(name, "/") {
				names[c.ID] = name
			}
		}
	}
	return names, nil
}

// DockerHas reports whether the Docker at a socket knows a runtime.
func DockerHas(ctx context.Context, socket string, runtime Runtime) (bool, error) {
	var info struct{ Runtimes map[string]json.RawMessage }
	if err := askDocker(ctx, socket, "/info", &info); err != nil {
		return false, fmt.Errorf("list Docker's runtimes: %w", err)
	}
	_, ok := info.Runtimes[runtime.Handler()]
	return ok, nil
}

// DockerImageID returns the id of an image, if this machine has a Docker that answers and has it.
func DockerImageID(ctx context.Context, name string) (id string, ok bool) {
	var image struct{ ID string }
	socket, err := dockerSocket()
	if err == nil {
		err = askDocker(ctx, socket, "/images/"+name+"/json", &image)
	}
	return image.ID, err == nil
}

// SaveDockerImage returns an image as `docker save` writes it.
func SaveDockerImage(ctx context.Context, id string) (io.ReadCloser, error) {
	socket, err := dockerSocket()
	if err != nil {
		return nil, err
	}
	return getFromDocker(ctx, socket, "/images/"+id+"/get")
}

func dockerSocket() (string, error) {
	host := cmp.Or(os.Getenv("DOCKER_HOST"), "unix://"+DefaultDockerSocket)
	socket, ok := strings.CutPrefix(host, "unix://")
	if !ok {
		return "", fmt.Errorf("DOCKER_HOST is %s, which is not this machine's Docker; unset it", host)
	}
	return socket, nil
}

func askDocker(ctx context.Context, socket, path string, answer any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := getFromDocker(ctx, socket, path)
	if err != nil {
		return err
	}
	defer body.Close()
	return json.NewDecoder(body).Decode(answer)
}

func getFromDocker(ctx context.Context, socket, path string) (io.ReadCloser, error) {
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://docker"+path, nil)
	if err != nil {
		return nil, err
	}
	reply, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	if reply.StatusCode != http.StatusOK {
		reply.Body.Close()
		return nil, fmt.Errorf("%s answered %s", socket, reply.Status)
	}
	return reply.Body, nil
}
