// Command client is an ordinary Go program for the tests to run in a sandbox. It authenticates with
// $TOKEN, and prints what the server answers.
//
//	client get URL | websocket URL | grpc HOST:PORT METHOD
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

var bearer = "Bearer " + os.Getenv("TOKEN")

func main() {
	switch os.Args[1] {
	case "get":
		get(os.Args[2])
	case "websocket":
		chat(os.Args[2])
	case "grpc":
		converse(os.Args[2], os.Args[3])
	default:
		log.Fatal("unknown command")
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func get(url string) {
	request := must(http.NewRequest(http.MethodGet, url, nil))
	request.Header.Set("Authorization", bearer)
	response, err := http.DefaultClient.Do(request)
	check(err)
	defer response.Body.Close()
	must(io.Copy(os.Stdout, response.Body))
}

func chat(url string) {
	config := must(websocket.NewConfig(url, "https://client.test"))
	config.Header.Set("Authorization", bearer)
	conn := must(websocket.DialConfig(config))
	for _, text := range []string{"one", "two"} {
		check(websocket.Message.Send(conn, text))
		check(websocket.Message.Receive(conn, &text))
		fmt.Println(text)
	}
}

// converse waits for each answer before it sends the next message.
func converse(target, method string) {
	conn := must(grpc.NewClient("passthrough:///"+target, grpc.WithTransportCredentials(credentials.NewTLS(nil))))
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", bearer)
	stream := must(conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method))
	for texts := []string{"one", "two"}; ; {
		// A failure to send shows as the result of receiving.
		if len(texts) > 0 {
			_, texts = stream.SendMsg(wrapperspb.String(texts[0])), texts[1:]
		} else {
			_ = stream.CloseSend()
		}
		var answer wrapperspb.StringValue
		if err := stream.RecvMsg(&answer); err != nil {
			fmt.Println(err, stream.Trailer().Get("total"))
			return
		}
		fmt.Println(answer.Value)
	}
}
