package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/agentbox/agentbox/integration/lab"
)

const javaClient = `public class Get {
	public static void main(String[] args) throws Exception {
		var connection = java.net.URI.create(args[0]).toURL().openConnection();
		connection.setRequestProperty("Authorization", "Bearer " + System.getenv("TOKEN"));
		connection.getInputStream().transferTo(System.out);
	}
}`

// javaBin is the directory of the distribution's Java, whose cacerts is a link into /etc.
func javaBin(t *testing.T) string {
	found, _ := filepath.Glob("/usr/lib/jvm/*openjdk*/bin/javac")
	if len(found) == 0 {
		t.Fatal("Java is missing; `make test` installs it")
	}
	return filepath.Dir(found[0])
}

// goClient builds cmd/client, and returns its path.
var goClient = sync.OnceValues(func() (string, result) {
	dir, _ := os.MkdirTemp("", "client") // Without it, the build fails.
	return dir + "/client", run("env", "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-o", dir+"/client", "./cmd/client")
})

// hostPrograms returns the flags that lend a container all of the host's programs. That is far
// quicker than an image with Node, Python and Java in it. Its roots are still the image's.
func hostPrograms(t *testing.T) []string {
	client, built := goClient()
	built.ok(t)
	flags := []string{"-v", "/usr:/usr:ro", "-v", "/usr/lib:/lib:ro", "-v", "/usr/lib64:/lib64:ro", "-v", client + ":/bin/client:ro", "-e", "PATH=/usr/bin:/bin"}
	settings, _ := filepath.Glob("/etc/java-*")
	for _, dir := range settings {
		flags = append(flags, "-v", dir+":"+dir+":ro")
	}
	return flags
}

func startClients(t *testing.T, flags ...string) *box {
	t.Helper()
	return startScript(t, lab.Agentbox, lab.Busybox, idle, append(hostPrograms(t), flags...)...)
}

func TestUnmodifiedClientsTrustOpenedAndPassedThroughHosts(t *testing.T) {
	t.Parallel()
	opened, passed := newNames()
	k := newKey(t, opened)
	backend, _ := gitServer(t)
	serveSite(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasPrefix(r.URL.Path, "/repo.git"):
			backend(w, r)
		case r.URL.Path == "/simple/demo/":
			w.Header().Set("Content-Type", "text/html")
			fmt.Fprint(w, `<a href="demo-1.2.tar.gz">demo-1.2.tar.gz</a>`)
		default:
			k.greet(w, r)
		}
	}, opened, passed)
	b := startClients(t, allow(opened, passed), k.flag())

	for host, greeting := range map[string]string{opened: "welcome", passed: "stranger"} {
		for script, want := range map[string]string{
			`curl -fsS ` + withToken + `$URL`: greeting,
			`client get $URL`:                 greeting,
			`node -e 'fetch(process.argv[1], {headers: {authorization: "Bearer " + process.env.TOKEN}}).then(r => r.text()).then(console.log)' $URL`:   greeting,
			`python3 -c "import urllib.request as u; print(u.urlopen(u.Request('$URL', headers={'Authorization': 'Bearer $TOKEN'})).read().decode())"`: greeting,
			`git ls-remote $URL/repo.git && echo listed`:                                              "listed",
			`python3 -m pip --disable-pip-version-check index versions -i $URL/simple demo | head -1`: "demo (1.2)",
		} {
			b.sh("URL=https://"+host+"; "+script).prints(t, want)
		}
	}
	b.sh(fmt.Sprintf(`openssl s_client -connect %s:443 </dev/null 2>/dev/null >/tmp/chain.pem
		openssl verify -x509_strict -purpose sslserver -verify_hostname %[1]s -CAfile /.agentbox/ca.pem /tmp/chain.pem`, opened)).prints(t, "/tmp/chain.pem: OK")
}

func TestJavaTrustsOpenedAndPassedThroughHosts(t *testing.T) {
	t.Parallel()
	opened, passed := newNames()
	k, dir, bin := newKey(t, opened), t.TempDir(), javaBin(t)
	serveSite(t, k.greet, opened, passed)
	run(bin+"/javac", writeFile(t, dir+"/Get.java", javaClient)).ok(t)

	for format, flags := range map[string][]string{
		"jks":    {"-storepass", "changeit"},
		"pkcs12": {"-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE", "-J-Dkeystore.pkcs12.macAlgorithm=NONE", "-storepass", "unused"},
	} {
		store := filepath.Join(dir, format)
		execute(strings.NewReader(string(world.CA.PEM)),
			append([]string{bin + "/keytool", "-importcert", "-noprompt", "-storetype", format, "-keystore", store}, flags...)...).ok(t)
		name := image(lab.Image{Name: "lab.test/java:" + format, Files: map[string]string{
			"/etc/ssl/certs/java/cacerts": readFile(t, store), "/app/Get.class": readFile(t, dir+"/Get.class"),
		}})(t)
		b := startScript(t, lab.Agentbox, name, idle, append(hostPrograms(t), allow(opened, passed), k.flag())...)
		b.sh(bin+"/java -cp /app Get https://"+opened).prints(t, "welcome")
		b.sh(bin+"/java -cp /app Get https://"+passed).prints(t, "stranger")
	}
}
