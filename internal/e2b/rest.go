package e2b

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/agentbox/agentbox/internal/fleet"
)

func (s *server) restRoutes() http.Handler {
	mux := http.NewServeMux()
	templates := refuse(unserved("building or changing templates", "add [templates.NAME] with an image to the host's configuration, or make a snapshot"))
	secrets := refuse(unserved("E2B's secrets", "run `agentbox secret set` on the host, and name the secret in the template's profile"))
	for pattern, h := range map[string]handler{
		"POST /v2/sandboxes":              s.create,
		"GET /v2/sandboxes":               s.list,
		"POST /v2/sandboxes/{id}/connect": s.connect,
		"GET /sandboxes/{id}":             s.info,
		"DELETE /sandboxes/{id}":          s.kill,
		"POST /sandboxes/{id}/timeout":    s.setTimeout,
		"POST /sandboxes/{id}/pause":      s.pause,
		"POST /sandboxes/{id}/fork":       s.fork,
		"PUT /sandboxes/{id}/network":     s.setNetwork,
		"GET /sandboxes/{id}/metrics":     s.metrics,
		"POST /sandboxes/{id}/snapshots":  s.snapshot,
		"GET /snapshots":                  s.listSnapshots,
		"DELETE /templates/{id}":          s.deleteSnapshot,
		"POST /volumes":                   s.createVolume,
		"GET /volumes":                    s.listVolumes,
		"GET /volumes/{id}":               s.volumeInfo,
		"DELETE /volumes/{id}":            s.deleteVolume,

		"DELETE /templates/tags": templates, "/templates": templates, "/templates/": templates,
		"/v2/templates": templates, "/v2/templates/": templates, "/v3/templates": templates,
		"/secrets": secrets, "/secrets/": secrets,
		"/": unknownCall,
	} {
		mux.Handle(pattern, h)
	}
	return mux
}

// readJSON refuses a field that it does not know, since that may be a restriction. An empty body is an empty object.
func readJSON(w http.ResponseWriter, r *http.Request, into any) error {
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(bodyTimeout)) // Both protocols have deadlines.
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxJSON))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil {
		// Only at the end of the body does the server begin to notice that a client has gone.
		if _, err = decoder.Token(); err == nil {
			err = errors.New("more follows the object")
		}
	}
	if errors.Is(err, io.EOF) {
		_ = control.SetReadDeadline(time.Time{})
		return nil
	}
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return statusError{http.StatusRequestEntityTooLarge, "the body is larger than 1 MiB"}
	}
	return invalidf("the body is not what agentbox serves for this call: %.200s", err.Error())
}

// seconds is a time-out.
type seconds int32

func (s seconds) duration() time.Duration { return time.Duration(s) * time.Second }

type egress struct {
	AllowOut []string `json:"allowOut,omitempty"`
	DenyOut  []string `json:"denyOut,omitempty"`

	Rules       map[string]any `json:"rules,omitempty"`
	EgressProxy any            `json:"egressProxy,omitempty"`
}

func (e egress) network(internet *bool) (fleet.Network, error) {
	n := fleet.Network{AllowOut: e.AllowOut, DenyOut: e.DenyOut, Internet: internet}
	switch {
	case len(e.Rules) > 0:
		return n, unserved("network.rules", "to add a credential to requests, name a secret in the template's profile")
	case e.EgressProxy != nil:
		return n, unserved("network.egressProxy", "set network.proxy in the host's configuration")
	}
	return n, nil
}

type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

type createRequest struct {
	TemplateID string            `json:"templateID"`
	Timeout    seconds           `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	Internet   *bool             `json:"allow_internet_access"`
	Network    struct {
		egress
		AllowPublicTraffic bool   `json:"allowPublicTraffic"`
		MaskRequestHost    string `json:"maskRequestHost"`
		HTTPSPorts         []int  `json:"httpsPorts"`
	} `json:"network"`
	AutoPause       bool  `json:"autoPause"`
	AutoPauseMemory *bool `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	VolumeMounts []volumeMount `json:"volumeMounts"`
	MCP          any           `json:"mcp"`
	IAM          any           `json:"iam"`
}

var errWithoutMemory = unserved("pausing or resuming without the memory", "leave out keepMemory and onResume")

func isFalse(b *bool) bool { return b != nil && !*b }

func (c createRequest) settings() (s fleet.Settings, err error) {
	switch {
	case c.MCP != nil:
		return s, unserved("E2B's MCP gateway", "start the MCP servers as commands, or see `agentbox mcp`")
	case c.IAM != nil:
		return s, unserved("iam", "name a secret in the template's profile")
	case c.Network.AllowPublicTraffic:
		return s, unserved("network.allowPublicTraffic", "leave it out, and send the key or the sandbox's trafficAccessToken to reach a port")
	case c.Network.MaskRequestHost != "" || len(c.Network.HTTPSPorts) > 0:
		return s, unserved("network.maskRequestHost or httpsPorts", "a port is reached by plain HTTP, with the Host header that was sent")
	case isFalse(c.AutoPauseMemory):
		return s, errWithoutMemory
	}
	s = fleet.Settings{
		Template: c.TemplateID, Metadata: c.Metadata, Env: c.EnvVars, Volumes: map[string]string{}, AutoPause: c.AutoPause, AutoResume: c.AutoResume.Enabled,
	}
	for _, m := range c.VolumeMounts {
		if _, twice := s.Volumes[m.Path]; twice {
			return s, invalidf("two volumes are mounted at %.200q", m.Path)
		}
		s.Volumes[m.Path] = m.Name
	}
	s.Network, err = c.Network.network(c.Internet)
	return s, err
}

// identity is in every description of a sandbox.
type identity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Domain      string `json:"domain"`
}

func identify(r *http.Request, i fleet.Info) identity {
	// The SDK's getHost puts PORT-ID before the domain, and names under localhost lead to loopback.
	domain := r.Host
	if host, port, err := net.SplitHostPort(domain); err == nil && net.ParseIP(host).IsLoopback() {
		domain = "localhost:" + port
	}
	return identity{SandboxID: i.ID, TemplateID: i.Template, Alias: i.Template, ClientID: "agentbox", EnvdVersion: envdVersion, Domain: domain}
}

type access struct {
	identity
	EnvdAccessToken    string `json:"envdAccessToken"`
	TrafficAccessToken string `json:"trafficAccessToken"`
}

func (s *server) access(r *http.Request, i fleet.Info) *access {
	return &access{identify(r, i), s.key.token(forSandbox, i.ID), s.key.token(forPorts, i.ID)}
}

type detail struct {
	identity
	State        string            `json:"state"`
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	CPUCount     int               `json:"cpuCount"`
	MemoryMB     int64             `json:"memoryMB"`
	DiskSizeMB   int64             `json:"diskSizeMB"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	Internet     *bool             `json:"allowInternetAccess"`
	VolumeMounts []volumeMount     `json:"volumeMounts,omitempty"`
	Network      struct {
		egress
		AllowPublicTraffic bool `json:"allowPublicTraffic"`
	} `json:"network"`
	Lifecycle struct {
		OnTimeout  string `json:"onTimeout"`
		AutoResume bool   `json:"autoResume"`
	} `json:"lifecycle"`
}

func stateOf(i fleet.Info) string {
	if i.Paused {
		return "paused"
	}
	return "running"
}

func describe(r *http.Request, i fleet.Info) detail {
	d := detail{
		identity: identify(r, i), State: stateOf(i), StartedAt: i.Started.UTC(), EndAt: i.Ends.UTC(), Metadata: i.Metadata, Internet: i.Network.Internet,
		CPUCount: i.CPUs, MemoryMB: int64(i.Memory >> 20), DiskSizeMB: int64(i.Disk >> 20),
	}
	d.Network.AllowOut, d.Network.DenyOut = i.Network.AllowOut, i.Network.DenyOut
	d.Lifecycle.OnTimeout, d.Lifecycle.AutoResume = "kill", i.AutoResume
	if i.AutoPause {
		d.Lifecycle.OnTimeout = "pause"
	}
	for _, path := range slices.Sorted(maps.Keys(i.Volumes)) {
		d.VolumeMounts = append(d.VolumeMounts, volumeMount{i.Volumes[path], path})
	}
	return d
}

func (s *server) create(w http.ResponseWriter, r *http.Request) error {
	var body createRequest
	if err := readJSON(w, r, &body); err != nil {
		return err
	}
	settings, err := body.settings()
	if err != nil {
		return err
	}
	info, err := s.fleet.Create(r.Context(), settings, body.Timeout.duration())
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, s.access(r, info))
}

func (s *server) connect(w http.ResponseWriter, r *http.Request) error {
	var body struct {
		Timeout seconds `json:"timeout"`
		Memory  *bool   `json:"memory"`
	}
	if err := readJSON(w, r, &body); err != nil {
		return err
	} else if isFalse(body.Memory) {
		return errWithoutMemory
	}
	info, resumed, err := s.fleet.Connect(r.Context(), r.PathValue("id"), body.Timeout.duration())
	if err != nil {
		return err
	} else if resumed {
		return writeJSON(w, http.StatusCreated, s.access(r, info))
	}
	return writeJSON(w, http.StatusOK, s.access(r, info))
}

func (s *server) info(w http.ResponseWriter, r *http.Request) error {
	info, err := s.fleet.Get(r.Context(), r.PathValue("id"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, describe(r, info))
}

func (s *server) kill(w http.ResponseWriter, r *http.Request) error {
	return noContent(w, s.fleet.Kill(r.Context(), r.PathValue("id")))
}

func (s *server) setTimeout(w http.ResponseWriter, r *http.Request) error {
	var body struct {
		Timeout *seconds `json:"timeout"`
	}
	if err := readJSON(w, r, &body); err != nil {
		return err
	} else if body.Timeout == nil {
		return invalidf("the body needs a timeout, in seconds")
	}
	return noContent(w, s.fleet.SetTimeout(r.Context(), r.PathValue("id"), body.Timeout.duration()))
}

func (s *server) pause(w http.ResponseWriter, r *http.Request) error {
	var body struct {
		Memory *bool `json:"memory"`
	}
	if err := readJSON(w, r, &body); err != nil {
		return err
	} else if isFalse(body.Memory) {
		return errWithoutMemory
	}
	return noContent(w, s.fleet.Pause(r.Context(), r.PathValue("id")))
}

func (s *server) fork(w http.ResponseWriter, r *http.Request) error {
	body := struct {
		Timeout seconds `json:"timeout"`
		Count   int     `json:"count"`
	}{Count: 1}
	if err := readJSON(w, r, &body); err != nil {
		return err
	}
	forks, err := s.fleet.Fork(r.Context(), r.PathValue("id"), body.Count, body.Timeout.duration())
	if err != nil {
		return err
	}
	results := make([]struct {
		Sandbox *access  `json:"sandbox,omitempty"`
		Error   *problem `json:"error,omitempty"`
	}, len(forks))
	for i, fork := range forks {
		if fork.Err != nil {
			results[i].Error = problemOf(fork.Err)
		} else {
			results[i].Sandbox = s.access(r, fork.Info)
		}
	}
	return writeJSON(w, http.StatusCreated, results)
}

func (s *server) setNetwork(w http.ResponseWriter, r *http.Request) error {
	var body struct {
		egress
		Internet *bool `json:"allow_internet_access"`
	}
	if err := readJSON(w, r, &body); err != nil {
		return err
	}
	network, err := body.network(body.Internet)
	if err != nil {
		return err
	}
	return noContent(w, s.fleet.SetNetwork(r.Context(), r.PathValue("id"), network))
}

// metrics has one sample, taken now, since the service keeps no history.
func (s *server) metrics(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	start, startErr := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(query.Get("end"), "9000000000"), 10, 64)
	if startErr != nil || endErr != nil {
		return invalidf("start and end are in seconds since 1970")
	}
	info, err := s.fleet.Get(r.Context(), r.PathValue("id"))
	if err != nil {
		return err
	}
	// The SDK rounds both to seconds, and an end of "now" is past by the time that it arrives.
	now := time.Now()
	if info.Paused || start > now.Unix()+1 || end < now.Unix()-5 {
		return writeJSON(w, http.StatusOK, []any{})
	}
	session, err := s.fleet.Use(r.Context(), info.ID)
	if err != nil {
		return err
	}
	defer session.Close()
	u, err := session.Usage(session.Context)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, []map[string]any{{
		"timestamp": now.UTC(), "timestampUnix": now.Unix(), "cpuCount": info.CPUs, "cpuUsedPct": u.CpuPercent,
		"memTotal": u.MemoryTotal, "memUsed": u.MemoryUsed, "memCache": u.MemoryCached, "diskTotal": u.DiskTotal, "diskUsed": u.DiskUsed,
	}})
}

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
}

func describeSnapshot(s *fleet.Snapshot) snapshotInfo {
	if s.Named {
		return snapshotInfo{s.ID, []string{s.ID}}
	}
	return snapshotInfo{s.ID, []string{}}
}

type named struct {
	Name string `json:"name"`
}

func (s *server) snapshot(w http.ResponseWriter, r *http.Request) error {
	var body named
	if err := readJSON(w, r, &body); err != nil {
		return err
	}
	saved, err := s.fleet.Save(r.Context(), r.PathValue("id"), body.Name)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusCreated, describeSnapshot(saved))
}

func (s *server) deleteSnapshot(w http.ResponseWriter, r *http.Request) error {
	return noContent(w, s.fleet.DeleteSnapshot(r.PathValue("id")))
}
